"""From the engine's sums to the figures of a result's rows."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from mxlab import metrics
from mxlab.engine import estimate
from mxlab.engine.store import Piece
from mxlab.engine.terms import PROXIES
from mxlab.models.architecture import Architecture
from mxlab.options import SITES
from mxlab.plans import sizes
from mxlab.plans.rules import OUTSIDE, Slot, slots
from mxlab.plans.steps import Configuration, Step
from mxlab.recipes.recipe import KEPT_BITS, NONE

PERCENTILES = {"kl_median": 50, "kl_p90": 90, "kl_p99": 99, "kl_p999": 99.9, "kl_max": 100}
ALL_PROXIES = (*PROXIES, "kl_predicted")


@functools.lru_cache(maxsize=4)
def _values_by_layer(architecture: Architecture, context: int) -> np.ndarray:
    values = np.zeros((len(architecture.layers), len(SITES)))
    for slot in (slot for site in SITES for slot in slots(architecture, site)):
        values[_place(slot)] += sizes.slot_size(architecture, slot, NONE, context)[1]
    return np.where(values > 0, values, np.nan)


def _place(slot: Slot | Step) -> tuple[int, int]:
    """The embedding counts with the first layer, and the head with the last."""
    return 0 if slot.site == "embedding" else -1 if slot.layer == OUTSIDE else slot.layer, SITES.index(slot.site)


def stored(architecture: Architecture, parameters: int, configuration: Configuration, context: int) -> dict[str, Any]:
    values = _values_by_layer(architecture, context)
    bits = KEPT_BITS * values
    for step in configuration.steps:
        own, count = sizes.slot_size(architecture, Slot(*step[:3]), step.recipe, context)
        bits[_place(step)] += own - KEPT_BITS * count
    by_layer = bits / values if configuration.checkpoint is None else values * np.nan
    return sizes.sizes(architecture, parameters, configuration, context) | {"bits_by_layer": by_layer}


def of_scores(scores: Mapping[str, np.ndarray], baseline_loss: np.ndarray) -> dict[str, Any]:
    """From per-token scores [chunks, positions]. Errors are over chunks, which are independent as tokens are not."""
    kl, loss, same = (scores[name].mean(1) for name in ("kl", "loss", "same_top"))
    rise = loss - baseline_loss.mean(1)
    with np.errstate(over="ignore", invalid="ignore"):
        ppl, ratio = np.exp(loss.mean()), np.exp(rise.mean())
        return {
            "kl": kl.mean(),
            "kl_se": metrics.standard_error(kl),
            "ppl": ppl,
            "ppl_se": ppl * metrics.standard_error(loss),
            "ppl_ratio": ratio,
            "ppl_ratio_se": ratio * metrics.standard_error(rise),
            "top1": same.mean() if np.isfinite(kl).all() else np.nan,
            "top1_se": metrics.standard_error(same) if np.isfinite(kl).all() else np.nan,
            "delta_p_rms": np.sqrt(np.mean(scores["delta_p"] ** 2)),
            **dict(zip(PERCENTILES, np.percentile(scores["kl"], list(PERCENTILES.values())), strict=True)),
            "nonfinite": np.count_nonzero(~np.isfinite(scores["kl"] + scores["loss"])),
            "kl_by_chunk": kl,
            "loss_by_chunk": loss,
            "kl_by_position": scores["kl"].mean(0),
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
    configuration: Configuration, terms: Mapping[Step, Piece], architecture: Architecture, baseline_loss: np.ndarray
) -> dict[str, Any]:
    own = [terms[step] for step in configuration.steps]
    prediction, layers = estimate.combined(own), len(architecture.layers)
    # An error can send a token to other experts, which no gradient foresees.
    routed = any(layer.experts for layer in architecture.layers) and bool(own)
    by_layer, used = np.zeros((layers, len(SITES))), np.zeros((layers, len(SITES)), bool)
    for step, term in zip(configuration.steps, own, strict=True):
        by_layer[_place(step)] += term["by_chunk"].mean()
        used[_place(step)] = True
    with np.errstate(over="ignore"):
        figures = {
            "kl_predicted": prediction.kl,
            "kl_predicted_low": prediction.low,
            "kl_predicted_high": prediction.high,
            "prediction_in_range": float(prediction.in_range and not routed),
            "ppl_predicted": np.exp(baseline_loss.mean() + prediction.kl),
            "predicted_by_layer": np.where(used, by_layer, np.nan),
        }
    if own and "proxies" in own[0]:
        figures["proxy_value"] = np.append(sum(term["proxies"] for term in own), prediction.kl)
        if not any(step.site in ("k", "v", "q") for step in configuration.steps):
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
    steps: Sequence[Step], terms: Mapping[Step, Piece], layers: int, context: int
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Variables by recipe and site, and their coordinates. Steps that share a place and a recipe's text count once."""
    distinct = {(*step[:3], step.recipe.text): step for step in steps}.values()
    recipes = {text: index for index, text in enumerate(dict.fromkeys(step.recipe.text for step in distinct))}
    tensors = {
        name: index
        for index, name in enumerate(dict.fromkeys(tensor_label(step.name) for step in distinct if step.name))
    }
    heads, channels = np.max([terms[step].get("by_channel", np.zeros((0, 0))).shape for step in distinct], 0)
    lengths = {
        "tensor": (layers, len(tensors)),
        "head": (layers, heads),
        "channel": (layers, channels),
        "position": (context,),
    }
    found = {name: np.full((len(recipes), len(SITES), *shape), np.nan, np.float32) for name, shape in lengths.items()}

    def add(name: str, step: Step, where: tuple[Any, ...], values: Any) -> None:
        cells = found[name][recipes[step.recipe.text], SITES.index(step.site)]
        cells[where] = np.nan_to_num(cells[where]) + values

    for step in distinct:
        term = terms[step]
        if step.name:
            add("tensor", step, (step.layer, tensors[tensor_label(step.name)]), term["by_chunk"].mean())
        if step.site != "weights":
            add("position", step, (...,), term["by_position"])
        if "by_channel" in term:
            add("head", step, (step.layer, slice(len(term["by_channel"]))), term["by_channel"].sum(1))
            add("channel", step, (step.layer, slice(term["by_channel"].shape[1])), term["by_channel"].sum(0))
    variables = {f"predicted_by_{name}": values for name, values in found.items() if np.isfinite(values).any()}
    coordinates = {
        "recipe": list(recipes),
        "tensor": list(tensors),
        "attention_head": range(heads),
        "channel": range(channels),
    }
    return variables, coordinates | {"token": range(context)}
