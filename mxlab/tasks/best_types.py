"""A stock type for each tensor of a GGUF file: the least predicted KL within a size and a time."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from mxlab.engine import costs
from mxlab.engine.calibration import Calibration
from mxlab.errors import InputError
from mxlab.exports import gguf_file, gguf_tensors
from mxlab.models.architecture import Architecture
from mxlab.plans import allocation, mixes, presets, stock
from mxlab.plans.rules import Plan
from mxlab.plans.sizes import geometry_at
from mxlab.plans.slots import Slot, tensor_name, width_at
from mxlab.recipes.parse import parse_recipe
from mxlab.recipes.recipe import Recipe


class _Tensor(NamedTuple):
    """The slots that a file stores as one tensor, the recipes open to them, and the one that the plain mix has."""

    slots: list[Slot]
    recipes: list[Recipe]
    plain: Recipe


def _reads(architecture: Architecture, slot: Slot) -> float:
    """How many of a weight's values a token is multiplied by."""
    if slot.site == "layer_embedding" or (slot.site == "embedding" and not architecture.tied):
        return 0
    experts = architecture.layers[slot.layer].experts if ".experts." in slot.name else None
    rows = architecture.linear_shape(slot.layer, slot.name)[0] if slot.name else architecture.vocabulary
    return rows * width_at(architecture, slot) * (experts.active / experts.count if experts else 1)


class TypeChoice:
    """Beside a `plain` mix, and among the ROCmFPX fork's types if that is one of its own."""

    def __init__(self, architecture: Architecture, plain: Plan) -> None:
        self.architecture, self.is_rocm = architecture, plain.name in presets.ROCM_MIXES
        recipes, stacks = plain.recipes(architecture), defaultdict(list)
        for slot in recipes:
            if not (slot.site == "head" and architecture.tied):
                stacks[gguf_tensors.stored_name(architecture, tensor_name(architecture, slot))].append(slot)
        self.tensors = [
            _Tensor(own, self._open_to(own[0], recipes[own[0]]), recipes[own[0]]) for own in stacks.values()
        ]

    def _open_to(self, slot: Slot, plain: Recipe) -> list[Recipe]:
        if slot.site == "layer_embedding":
            # Calibration doesn't reach it, so nothing says what another type would cost.
            return [plain]
        names = stock.ROCM if self.is_rocm and slot.site == "weights" else tuple(stock.GGML)
        fitting = (name for name in names if mixes.fits(name, width_at(self.architecture, slot)))
        return [parse_recipe(stock.best_recipe(name), slot.site) for name in fitting]

    def _bytes(self, tensor: _Tensor, recipe: Recipe) -> int:
        return gguf_file.aligned(
            sum(geometry_at(self.architecture, slot, recipe).block_bits for slot in tensor.slots) / 8
        )

    @property
    def plain_bytes(self) -> int:
        return sum(self._bytes(tensor, tensor.plain) for tensor in self.tensors)

    @property
    def least_bytes(self) -> int:
        return sum(min(self._bytes(tensor, recipe) for recipe in tensor.recipes) for tensor in self.tensors)

    def _kl(self, calibration: Calibration, tensor: _Tensor) -> np.ndarray:
        if len(tensor.recipes) == 1:
            return np.zeros(1)
        setup, formats = calibration.setup, [recipe.format for recipe in tensor.recipes]
        key = setup.key("costs", calibration.hash, list(map(str, tensor.slots)), [fmt.spelling for fmt in formats])
        if (piece := setup.store.get(key)) is None:
            piece = {"kl": np.sum([costs.predicted(calibration, slot, formats) for slot in tensor.slots], 0)}
            setup.store.put(key, piece)
        return piece["kl"]

    def _time_limits(self) -> list[allocation.Limit]:
        """In each build, little slower than the plain mix. The fork's kernels have not been timed."""
        if self.is_rocm:
            return []
        reads = [(sum(_reads(self.architecture, slot) for slot in own.slots), own) for own in self.tensors]
        uses = np.array([np.multiply(count, stock.GGML[recipe.name]) for count, own in reads for recipe in own.recipes])
        plain = np.sum([np.multiply(count, stock.GGML[own.plain.name]) for count, own in reads], 0)
        return list(zip(uses.T, stock.SLOWEST * plain, strict=True))

    def best(self, calibration: Calibration, byte_count: int) -> Plan:
        """For tensors that take at most `byte_count` together."""
        calibration.curvatures.gather()
        parts = []
        with calibration.setup.working("choosing types", len(self.tensors)) as bar:
            for tensor in self.tensors:
                sizes = np.array([8.0 * self._bytes(tensor, recipe) for recipe in tensor.recipes])
                parts.append(allocation.Part("file", 1, sizes, self._kl(calibration, tensor)))
                bar.update()
        budget = {"file": 8 * byte_count / len(parts)}
        # Below the smallest mix, the size may leave no room to keep up with it.
        picks = allocation.within_bits(parts, budget, self._time_limits()) or allocation.within_bits(parts, budget)
        if picks is None:
            raise InputError("every choice of types within this size gives NaN or Inf")
        chosen = {
            slot: own.recipes[pick].text for own, pick in zip(self.tensors, picks, strict=True) for slot in own.slots
        }
        return presets.plan_for("best", self.architecture, chosen)
