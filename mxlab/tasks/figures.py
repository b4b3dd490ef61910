"""From the engine's sums to the figures of a result's rows."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from mxlab import intervals, metrics
from mxlab.engine import estimate
from mxlab.engine.store import Piece
from mxlab.engine.terms import PROXIES
from mxlab.models.architecture import Architecture
from mxlab.plans.placements import Configuration, Placement
from mxlab.plans.sizes import Sizes
from mxlab.plans.slots import OUTSIDE, Slot
from mxlab.sites import HEAD_SITES, SITES

PERCENTILES = {"kl_median": 50, "kl_p90": 90, "kl_p99": 99, "kl_p999": 99.9, "kl_max": 100}
ALL_PROXIES = (*PROXIES, "kl_predicted")


def _plain_by_layer(sizes: Sizes) -> tuple[np.ndarray, np.ndarray]:
    """The baseline's bits and values."""
    totals = np.zeros((len(sizes.architecture.layers), len(SITES), 2))
    for slot, size in sizes.plain.items():
        totals[_place(slot)] += size
    return totals[..., 0], np.where(totals[..., 1] > 0, totals[..., 1], np.nan)


def _place(slot: Slot | Placement) -> tuple[int, int]:
    """The embedding counts with the first layer, and the head with the last."""
    return -1 if slot.site == "head" else 0 if slot.layer == OUTSIDE else slot.layer, SITES.index(slot.site)


def stored(sizes: Sizes, configurations: Sequence[Configuration]) -> dict[Configuration, dict[str, Any]]:
    (plain, values), found = _plain_by_layer(sizes), {}
    for configuration in configurations:
        bits = np.full_like(plain, np.nan) if configuration.checkpoint else plain.copy()
        for placed in configuration.placements:
            bits[_place(placed)] += sizes.untabled_bits(placed.slot, placed.recipe) - sizes.plain_bits(placed.slot)
        found[configuration] = sizes.of(configuration) | {"bits_by_layer": bits / values}
    return found


def of_scores(scores: Mapping[str, np.ndarray], baseline_loss: np.ndarray) -> dict[str, Any]:
    """From per-token scores [chunks, positions]."""
    kl, loss, same = (scores[name] for name in ("kl", "loss", "same_top"))
    with np.errstate(over="ignore", invalid="ignore"):
        rise, is_finite = loss - baseline_loss, np.isfinite(kl).all()
        ppl, ratio = np.exp(loss.mean()), np.exp(rise.mean())
        return {
            "kl": kl.mean(),
            "kl_se": intervals.error_of_mean(kl),
            "ppl": ppl,
            "ppl_se": ppl * intervals.standard_error(loss.reshape(-1)),
            "ppl_ratio": ratio,
            "ppl_ratio_se": ratio * intervals.error_of_mean(rise),
            "top1": same.mean() if is_finite else np.nan,
            "top1_se": intervals.error_of_mean(same) if is_finite else np.nan,
            "delta_p_rms": np.sqrt(np.mean(scores["delta_p"] ** 2)),
            **dict(zip(PERCENTILES, np.percentile(kl, list(PERCENTILES.values())), strict=True)),
            "nonfinite": np.count_nonzero(~np.isfinite(kl + loss)),
            "kl_by_chunk": kl.mean(1),
            "loss_by_chunk": loss.mean(1),
            "kl_by_position": kl.mean(0),
        }


def of_baseline(loss: np.ndarray) -> dict[str, Any]:
    """The baseline's row from its loss alone: it can't differ from itself."""
    return of_scores({"kl": 0 * loss, "loss": loss, "same_top": np.ones_like(loss), "delta_p": 0 * loss}, loss)


def measured(piece: Piece, baseline_loss: np.ndarray) -> dict[str, Any]:
    tallies = dict(zip(metrics.TALLY, np.moveaxis(piece["tallies"], -1, 0), strict=True))
    queries, kl, error, signal = piece["attention"].T
    figures = of_scores(piece, baseline_loss)
    with np.errstate(divide="ignore", invalid="ignore"):
        return figures | {
            "nonfinite": figures["nonfinite"] + tallies["nonfinite"].sum(),
            "nonfinite_by_layer": tallies["nonfinite"],
            "sqnr": metrics.decibels(tallies["signal"], tallies["error"]),
            "clipped": tallies["clipped"] / tallies["count"],
            "zeroed": tallies["zeroed"] / tallies["count"],
            "attention_kl": kl / queries,
            "attention_error": error / signal,
        }


def predicted(
    configuration: Configuration,
    terms: Mapping[Placement, Piece],
    architecture: Architecture,
    baseline_loss: np.ndarray,
) -> dict[str, Any]:
    own = [terms[placed] for placed in configuration.placements]
    prediction, layers = estimate.combined(own, baseline_loss.size), len(architecture.layers)
    # An error can send a token to other experts, which no gradient foresees.
    routed = any(layer.experts for layer in architecture.layers) and bool(own)
    by_layer, used = np.zeros((layers, len(SITES))), np.zeros((layers, len(SITES)), bool)
    for placed, term in zip(configuration.placements, own, strict=True):
        by_layer[_place(placed)] += term["by_chunk"].mean()
        used[_place(placed)] = True
    with np.errstate(over="ignore"):
        figures = {
            "kl_predicted": prediction.kl,
            "kl_predicted_low": prediction.low,
            "kl_predicted_high": prediction.high,
            "prediction_in_range": float(prediction.in_range and not routed),
            "ppl_predicted": np.exp(baseline_loss.mean() + prediction.kl),
            "predicted_by_configuration": prediction.kl,
            "predicted_by_layer": np.where(used, by_layer, np.nan),
        }
    if own and "proxies" in own[0]:
        figures["proxy_value"] = np.append(sum(term["proxies"] for term in own), prediction.kl)
        if not any(placed.site in HEAD_SITES for placed in configuration.placements):
            figures["proxy_value"][PROXIES.index("attention_kl")] = np.nan
    return figures


def agreement(rows: Sequence[Mapping[str, Any]]) -> np.ndarray:
    """Each proxy's Spearman correlation with measured KL, over the rows that have both; NaN with fewer than three."""
    both = [[*row["proxy_value"], row["kl"]] for row in rows if "proxy_value" in row and "kl" in row]
    return pd.DataFrame(both, columns=[*ALL_PROXIES, "kl"]).corr("spearman", 3)["kl"].to_numpy()[:-1]


def tensor_label(name: str) -> str:
    """The name without an expert's number."""
    module, _, rest = name.partition(".experts.")
    return f"{module}.experts.{rest.partition('.')[2]}" if rest else name


def breakdowns(
    placements: Sequence[Placement], terms: Mapping[Placement, Piece], layers: int, context: int
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Variables by recipe and site, and their coordinates. A slot counts once under each recipe's text."""
    distinct = {(placed.slot, placed.recipe.text): placed for placed in placements}.values()
    recipes = {text: index for index, text in enumerate(dict.fromkeys(placed.recipe.text for placed in distinct))}
    tensors = {
        name: index
        for index, name in enumerate(dict.fromkeys(tensor_label(placed.name) for placed in distinct if placed.name))
    }
    heads, channels = np.max([terms[placed].get("by_channel", np.zeros((0, 0))).shape for placed in distinct], 0)
    heads = max([heads, *(head + 1 for placed in distinct for head in placed.slot.heads)])
    lengths = {
        "tensor": (layers, len(tensors)),
        "head": (layers, heads),
        "channel": (layers, channels),
        "position": (context,),
    }
    found = {name: np.full((len(recipes), len(SITES), *shape), np.nan, np.float32) for name, shape in lengths.items()}

    def add(name: str, placed: Placement, where: tuple[Any, ...], values: Any) -> None:
        cells = found[name][recipes[placed.recipe.text], SITES.index(placed.site)]
        cells[where] = np.nan_to_num(cells[where]) + values

    for placed in distinct:
        term = terms[placed]
        if placed.name:
            add("tensor", placed, (placed.layer, tensors[tensor_label(placed.name)]), term["by_chunk"].mean())
        if placed.site != "weights":
            add("position", placed, (...,), term["by_position"])
        if "by_channel" in term:
            own = list(placed.slot.heads or range(len(term["by_channel"])))
            add("head", placed, (placed.layer, own), term["by_channel"].sum(1))
            add("channel", placed, (placed.layer, slice(term["by_channel"].shape[1])), term["by_channel"].sum(0))
    variables = {f"predicted_by_{name}": values for name, values in found.items() if np.isfinite(values).any()}
    coordinates = {
        "recipe": list(recipes),
        "tensor": list(tensors),
        "attention_head": range(heads),
        "channel": range(channels),
    }
    return variables, coordinates | {"token": range(context)}
