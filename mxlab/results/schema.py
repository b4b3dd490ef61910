"""The names, units and dimensions of a results Dataset."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import xarray as xr

from mxlab.sites import SITES

FORMAT_VERSION = 1
AXES = (*SITES, "plan")
NONE, MIXED = "none", "mixed"
# xarray keeps only the first run's attributes when it joins several, so a variable repeats those that name a run.
RUN, RUN_SETTINGS = "run_settings", ("model", "baseline", "text", "context", "chunks", "method", "verb")

# name: (units, meaning). These lie on the grid of recipes, and are the numeric columns of the table.
SUMMARIES = {
    "kv_bits": ("bits/value", "K/V cache size"),
    "weight_bits": ("bits/value", "weight size"),
    "kl": ("nats", "KL divergence from the baseline"),
    "kl_se": ("nats", "standard error of kl, by chunk"),
    "ppl": ("1", "perplexity"),
    "ppl_se": ("1", "standard error of ppl, by token, as llama-perplexity gives it"),
    "ppl_ratio": ("1", "perplexity over the baseline's"),
    "ppl_ratio_se": ("1", "standard error of ppl_ratio, paired by chunk"),
    "top1": ("fraction", "tokens with the baseline's top choice"),
    "top1_se": ("fraction", "standard error of top1, by chunk"),
    "delta_p_rms": ("probability", "RMS change in the next token's probability"),
    "kl_median": ("nats", "median KL of a token"),
    "kl_p90": ("nats", "90th percentile of a token's KL"),
    "kl_p99": ("nats", "99th percentile of a token's KL"),
    "kl_p999": ("nats", "99.9th percentile of a token's KL"),
    "kl_max": ("nats", "greatest KL of a token"),
    "nonfinite": ("values", "NaN and Inf among quantized values and scored tokens"),
    "kl_predicted": ("nats", "predicted KL divergence"),
    "kl_predicted_low": ("nats", "lower end of the prediction's 90% interval"),
    "kl_predicted_high": ("nats", "upper end of the prediction's 90% interval"),
    "ppl_predicted": ("1", "the baseline's perplexity times exp(kl_predicted)"),
    "prediction_in_range": ("1", "1 where the second-order approximation holds, else 0"),
    "k_bits": ("bits/value", "K cache size"),
    "v_bits": ("bits/value", "V cache size"),
    "activation_bits": ("bits/value", "activation size"),
    "cache_bytes": ("bytes", "K/V cache of one sequence at the run's context, with its share of the tables"),
    "table_bytes": ("bytes", "calibrated tables of the cache and activations"),
    "file_bytes": ("bytes", "whole model"),
}

# name: (dimensions, units, meaning). These lie on `configuration`, or on `recipe` where configurations share them.
_LAYERS, _TERMS = ("configuration", "layer", "site"), ("recipe", "site")
DETAILS = {
    "kl_by_chunk": (("configuration", "chunk"), "nats", "mean KL in each chunk"),
    "loss_by_chunk": (("configuration", "chunk"), "nats", "mean loss in each chunk"),
    "kl_by_position": (("configuration", "position"), "nats", "mean KL at each scored position"),
    "bits_by_layer": (_LAYERS, "bits/value", "size, without calibrated tables"),
    "sqnr": (_LAYERS, "dB", "signal to quantization noise ratio"),
    "clipped": (_LAYERS, "fraction", "values beyond the end of their block's grid"),
    "zeroed": (_LAYERS, "fraction", "nonzero values that became zero"),
    "nonfinite_by_layer": (_LAYERS, "values", "NaN and Inf after quantizing"),
    "attention_kl": (_LAYERS[:2], "nats", "KL of the attention weights, on each batch's first chunk"),
    "attention_error": (_LAYERS[:2], "1", "relative squared error of attention's output, on the same chunks"),
    "checkpoint_sqnr": (("configuration", "checkpoint_tensor"), "dB", "a checkpoint's tensors against the model's"),
    "checkpoint_bits": (("configuration", "checkpoint_tensor"), "bits/value", "a checkpoint's tensors as stored"),
    "predicted_by_configuration": (("configuration",), "nats", "predicted KL divergence"),
    "predicted_by_layer": (_LAYERS, "nats", "share of the predicted KL"),
    "predicted_by_tensor": ((*_TERMS, "layer", "tensor"), "nats", "predicted KL by linear layer or input"),
    "predicted_by_head": ((*_TERMS, "layer", "attention_head"), "nats", "predicted KL by head"),
    "predicted_by_channel": ((*_TERMS, "layer", "channel"), "nats", "predicted KL by channel of a head"),
    "predicted_by_position": ((*_TERMS, "token"), "nats", "predicted KL by the quantized token's position"),
    "search_bits": (("search_size", "search_point"), "bits/value", "sizes of the best plans that a search saw"),
    "search_kl": (("search_size", "search_point"), "nats", "their predicted KL on calibration text"),
    "proxy_value": (("configuration", "proxy"), "1", "each proxy, summed over layers and sites"),
    "proxy_spearman": (("proxy",), "1", "rank correlation with measured KL"),
}


# The variables of `compare`, by tensor and format.
COMPARISON = {
    "value_count": ("values", "size of the tensor"),
    "bits": ("bits/value", "stored size, with scales and padding"),
    "padded": ("1", "1 where rows hold no whole number of blocks, else 0"),
    "sqnr": ("dB", "signal to quantization noise ratio"),
    "nmse": ("1", "squared error over squared signal"),
    "max_error": ("as the tensor", "worst error"),
    "crest": ("1", "mean over blocks of peak / RMS, after any rotation"),
    "error_clipping": ("fraction", "squared error of values beyond the end of their block's grid"),
    "error_flush": ("fraction", "squared error of values that became zero"),
    "error_scale": ("fraction", "the rest of the squared error, beyond what exact scales would leave"),
    "error_grid": ("fraction", "the rest of the squared error, up to what exact scales would leave"),
    "clipped": ("fraction", "values beyond the end of their block's grid"),
    "zeroed": ("fraction", "nonzero values that became zero"),
    "nonfinite": ("values", "NaN and Inf after quantizing"),
    "channel_rms": ("as the tensor", "RMS of each channel"),
}


@dataclass
class Row:
    """One configuration. `recipes` are as typed, and `axes` place it on the grid."""

    label: str
    fingerprint: str
    recipes: Mapping[str, str]
    axes: Mapping[str, str]
    values: dict[str, Any] = field(default_factory=dict)
    padded_sites: Sequence[str] = ()


def described(name: str, dimensions: Sequence[str], values: Any) -> tuple[Any, ...]:
    units, meaning = (SUMMARIES.get(name) or DETAILS[name])[-2:]
    return tuple(dimensions), values, {"units": units, "long_name": meaning}


def dataset(
    rows: Sequence[Row], shared: Mapping[str, Any], coordinates: Mapping[str, Any], attrs: Mapping[str, Any]
) -> xr.Dataset:
    """A grid with an axis for each site in use, "none" first. A cell that wasn't asked for is NaN, with no label."""
    axes = {axis: list(dict.fromkeys([NONE, *(row.axes[axis] for row in rows if axis in row.axes)])) for axis in AXES}
    axes = {axis: labels for axis, labels in axes.items() if any(axis in row.axes for row in rows)} or {"plan": [NONE]}
    places = {axis: {label: index for index, label in enumerate(labels)} for axis, labels in axes.items()}
    cells = tuple([places[axis][row.axes.get(axis, NONE)] for row in rows] for axis in axes)
    shape = [len(labels) for labels in axes.values()]

    def gridded(values: list[Any], empty: Any) -> np.ndarray:
        grid = np.full(shape, empty, object if isinstance(empty, str) else float)
        grid[cells] = values
        return grid

    variables = {
        n: described(n, list(axes), gridded([row.values.get(n, np.nan) for row in rows], np.nan)) for n in SUMMARIES
    }
    variables["label"] = (
        tuple(axes),
        gridded([row.label for row in rows], ""),
        {"long_name": "the cell's configuration"},
    )
    for name, (dimensions, *_) in DETAILS.items():
        if name in shared:
            variables[name] = described(name, dimensions, shared[name])
        elif found := [row.values[name] for row in rows if name in row.values]:
            missing = np.full_like(found[0], np.nan)
            variables[name] = described(name, dimensions, np.stack([row.values.get(name, missing) for row in rows]))
    used = {dimension for dimensions, *_ in variables.values() for dimension in dimensions}
    texts = {f"{site}_recipe": [row.recipes.get(site, NONE) for row in rows] for site in SITES}
    texts["fingerprint"] = [row.fingerprint for row in rows]
    texts["padded"] = [" ".join(row.padded_sites) for row in rows]
    variables |= {name: ("configuration", np.array(values, object)) for name, values in texts.items()}
    labels = axes | {"configuration": [row.label for row in rows]} | {n: c for n, c in coordinates.items() if n in used}
    coords = {name: np.array(values, object if isinstance(values[0], str) else None) for name, values in labels.items()}
    return with_run_settings(xr.Dataset(variables, coords, {"format_version": FORMAT_VERSION, **attrs}))


def is_comparison(results: Any) -> bool:
    return isinstance(results, xr.Dataset) and "nmse" in results


def with_run_settings(results: xr.Dataset, also: Sequence[str] = ()) -> xr.Dataset:
    """Text in a variable without a dimension would make every `mean` of the Dataset fail."""
    own = {name: str(results.attrs[name]) for name in (*RUN_SETTINGS, *also) if name in results.attrs}
    names, texts = (np.array(list(part), object) for part in (own, own.values()))
    variable = xr.DataArray(texts, {"setting": names}, attrs={"long_name": "what names each run"})
    return results.drop_vars([RUN, "setting"], errors="ignore").assign({RUN: variable})


def run_settings(results: xr.Dataset) -> dict[str, Any]:
    """What names a single run, also if it is a slice of several."""
    if RUN not in results:
        # A mean over runs drops their names, and xarray may have kept the first one's attributes.
        return {"model": "mean of runs"} if "kl" in results else dict(results.attrs)
    pairs = zip(np.ravel(results["setting"]), np.ravel(results[RUN]), strict=True)
    return {name: text for name, text in pairs if isinstance(text, str)}
