"""Plots: each takes a Dataset and an optional axes, and returns a Figure that you can go on editing."""

from mxlab.plots.configurations import frontier, heatmap, predicted_vs_measured
from mxlab.plots.layers import bit_allocation, kl_by_position, rotation_gain, sensitivity
from mxlab.plots.tensors import block_size, channel_outliers, error_by_cause

__all__ = [
    "bit_allocation",
    "block_size",
    "channel_outliers",
    "error_by_cause",
    "frontier",
    "heatmap",
    "kl_by_position",
    "predicted_vs_measured",
    "rotation_gain",
    "sensitivity",
]
