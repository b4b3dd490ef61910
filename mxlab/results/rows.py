"""A Dataset as rows, and the best of them."""

from typing import NamedTuple

import numpy as np
import pandas as pd
import scipy.special
import xarray as xr

from mxlab.errors import InputError
from mxlab.results.labels import BASELINE, PADDED
from mxlab.results.schema import NONE, SUMMARIES, run_settings
from mxlab.sites import SITES, VOCABULARY_SITES

SIZES = {"kv_bits": ("k", "v"), "weight_bits": ("weights",), "activation_bits": ("activations",)}
# Sizes that differ by less, as by a tensor scale, count as one size.
SIZE_DECIMALS = 3


def table(results: xr.Dataset) -> pd.DataFrame:
    """One run's configurations, in the order run, indexed by label: the columns of results.csv."""
    if "label" not in results or "kl" not in results:
        raise InputError("this Dataset doesn't hold a sweep's results")
    labels = results["label"].values.reshape(-1)
    filled = np.flatnonzero(labels != "")
    numbers = pd.DataFrame({name: results[name].values.reshape(-1)[filled] for name in SUMMARIES}, labels[filled])
    order = results["configuration"].values
    # Results that were stored before a site existed have no recipes for it.
    recipes = pd.DataFrame({site: results.get(f"{site}_recipe", NONE) for site in SITES}, order).fillna(NONE)
    padded = pd.Series(results["padded"].values if "padded" in results else "", order).fillna("")
    return recipes.join(numbers, how="inner").assign(padded=padded).rename_axis("configuration")


def marked(rows: pd.DataFrame, site: str, recipe: str) -> str:
    """The recipe, marked if it is padded at that site in any row."""
    is_padded = any(site in own.split() for own in rows["padded"][rows[site] == recipe]) if site in SITES else False
    return recipe + PADDED if is_padded else recipe


def quantized_baseline(results: xr.Dataset) -> str:
    """Such as "already q4_0"; empty for an unquantized model."""
    baseline = run_settings(results).get("baseline", "unquantized")
    return "" if baseline == "unquantized" else baseline


def quantized(rows: pd.DataFrame, size: str) -> pd.Series:
    return (rows[list(SIZES[size])] != NONE).any(axis=1)


def sizes_in_play(rows: pd.DataFrame) -> list[str]:
    """The size columns of the sites that some row quantizes."""
    ends = (rows[list(VOCABULARY_SITES)] != NONE).any(axis=None)
    found = [size for size in SIZES if quantized(rows, size).any()]
    return [*found, "file_bytes"] if ends else found or ["kv_bits"]


def best_kl(rows: pd.DataFrame) -> pd.Series:
    """Measured KL, or the prediction where there was no measurement."""
    return rows["kl"].where(rows["nonfinite"].notna(), rows["kl_predicted"])


def pareto(sizes: np.ndarray, losses: np.ndarray) -> list[int]:
    """The points that nothing at most as large, in each column of `sizes`, beats. By rising loss."""
    sizes = np.round(np.asarray(sizes, float).reshape(len(losses), -1 if len(losses) else 1), SIZE_DECIMALS)
    front: list[int] = []
    for index in np.lexsort((*sizes.T, losses)):
        if np.isfinite(losses[index]) and not (sizes[front] <= sizes[index]).all(1).any():
            front.append(int(index))
    return front


def comparable(rows: pd.DataFrame, size: str) -> pd.DataFrame:
    """The rows to plot against one size: those that quantize there."""
    own = rows[quantized(rows, size)] if size in SIZES else rows
    return own if len(own := own.drop(BASELINE, errors="ignore")) else rows.drop(BASELINE, errors="ignore")


def contenders(rows: pd.DataFrame) -> pd.DataFrame:
    """The rows that may be recommended: none that is padded and, if any were measured, only those."""
    rows = rows[rows["padded"] == ""]
    return rows[rows["kl"].notna()] if rows["kl"].notna().any() else rows


class Choice(NamedTuple):
    """The best configuration at a size, and those no larger whose KL is within noise of its own."""

    label: str
    size: float
    kl: float
    measured: bool
    ties: list[str]


def within_noise(results: xr.Dataset, rows: pd.DataFrame, first: str, second: str) -> bool:
    """Whether a 95% t-test of log KL, paired by chunk, can't tell them apart; or predicted intervals overlap."""
    if rows.loc[[first, second], "kl"].isna().any():
        pair = rows.loc[[first, second]]
        return not pair["kl_predicted_low"].max(skipna=False) > pair["kl_predicted_high"].min(skipna=False)
    difference = np.subtract(*np.log(results["kl_by_chunk"].sel(configuration=[first, second]).values + 1e-30))
    count = len(difference)
    return (
        count < 2
        or abs(difference.mean()) <= scipy.special.stdtrit(count - 1, 0.975) * difference.std(ddof=1) / count**0.5
    )


def choices(results: xr.Dataset, size: str) -> list[Choice]:
    """The Pareto front against one size, smallest first."""
    rows = contenders(comparable(table(results), size))
    if rows.empty:
        return []
    kl, found = best_kl(rows), []
    for label in rows.index[pareto(rows[size].to_numpy(), kl.to_numpy())[::-1]]:
        rivals = (
            kl[(rows[size].round(SIZE_DECIMALS) <= round(rows[size][label], SIZE_DECIMALS)) & kl.notna()]
            .drop(label)
            .nsmallest(20)
            .index
        )
        ties = [rival for rival in rivals if within_noise(results, rows, label, rival)]
        found.append(Choice(label, rows[size][label], kl[label], bool(np.isfinite(rows["kl"][label])), ties))
    return found
