"""Steps at work: their tables, and the tensors that they give."""

import functools
import zlib
from collections.abc import Callable, Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mxlab import metrics
from mxlab.engine.calibration import Calibration, SiteStatistics
from mxlab.engine.setup import Setup
from mxlab.formats import codec, exact
from mxlab.models import decoder
from mxlab.models.architecture import EMBEDDING
from mxlab.models.model import Resident
from mxlab.plans.rules import Calibrated
from mxlab.plans.steps import Step, width_at
from mxlab.recipes import tables, tokens, weights
from mxlab.recipes.basis import Change, Tables
from mxlab.recipes.recipe import CACHE_SITES, TOKEN_SITES
from mxlab.text import token_hash

DECODED_BYTES, INPUT_MODEL_BYTES, TABLE_BYTES = 2**29, 2**28, 2**29
# Codes that took a search or GPTQ stay in memory until they fill this.
SLOW_CODE_BYTES = 3 * 2**29
_finite_peak = jax.jit(exact.finite_peak)


class Quantized(NamedTuple):
    values: Array
    tally: np.ndarray


class Quantizers:
    def __init__(self, setup: Setup) -> None:
        self.setup, self.model, self.architecture = setup, setup.model, setup.model.architecture
        self.calibrations: dict[str, Calibration] = {}
        self.calibrated: list[Calibrated] = []
        self._saved: dict[str, np.ndarray] = {}
        self._tables, self._inputs = Resident(TABLE_BYTES), Resident(INPUT_MODEL_BYTES)
        self._decoded, self._codes = Resident(DECODED_BYTES), Resident(SLOW_CODE_BYTES, evicts=False)
        self._peaks: dict[Step, Array] = {}

    def add(self, calibrated: Calibrated) -> str:
        """Make a calibration text known. Returns the name by which steps refer to it."""
        name = token_hash(calibrated.tokens)
        if name not in self.calibrations or not calibrated.tables.keys() <= self._saved.keys():
            self.calibrated.append(calibrated)
        self.calibrations.setdefault(name, Calibration(self.setup, calibrated.tokens))
        self._saved |= calibrated.tables
        return name

    def _is_saved(self, step: Step) -> bool:
        return f"{step.key}/saved" in self._saved

    def calibrate(self, steps: Iterable[Step]) -> None:
        """Gather what the steps will read, in as few passes as possible."""
        wanted = {
            (s.calibration, s.site, s.recipe)
            for s in steps
            if s.calibration and (s.site == "weights" or not self._is_saved(s))
        }
        for name, calibration in self.calibrations.items():
            calibration.gather(
                {kind for own, site, recipe in wanted if own == name for kind in tables.needs(recipe, site)}
            )

    def _statistics(self, step: Step, layer: int, name: str) -> SiteStatistics:
        width = width_at(self.architecture, step.slot)
        return SiteStatistics(self.calibrations[step.calibration], layer, name, width)

    def _source(self, step: Step) -> tuple[int, str]:
        """The layer and tensor whose statistics shape the step."""
        if step.site in ("k", "q"):
            return self.architecture.cache_layer(step.layer), "k_before" if step.recipe.shaping.before_rope else "k"
        return step.layer, self.architecture.group_of(
            step.layer, step.name
        ) if step.site == "weights" else step.name or "v"

    def _shaping_tables(self, step: Step) -> Tables:
        shaping, (layer, name) = step.recipe.shaping, self._source(step)

        def derive() -> Tables:
            statistics = self._statistics(step, layer, name)
            if step.site in (*CACHE_SITES, "q"):
                return tables.cache_shaping(shaping, statistics)
            matrices = [self.model.load(f"layers.{layer}.{n}.weight") for n in self.architecture.linears(layer)[name]]
            return tables.weight_shaping(shaping, statistics, matrices, step.seed)

        own = self._tables.get((layer, name, shaping, step.seed, step.calibration), derive)
        if step.site == "q":
            attention = self.architecture.attention(step.layer)
            return own.dual().repeated(attention.heads // attention.kv_heads)
        return own.dual() if step.site == "activations" else own

    def _derived_tables(self, step: Step) -> Tables:
        if self._is_saved(step):
            return Tables(*(self._saved.get(f"{step.key}/{name}") for name in Tables._fields))
        shaping = step.recipe.shaping
        own = self._shaping_tables(step) if shaping.calibrated else Tables()
        if step.site not in TOKEN_SITES:
            return own
        source = (step.layer, "q") if step.site == "q" else self._source(step)
        return tables.token_tables(step.recipe, Change(shaping.basis, step.seed, own), self._statistics(step, *source))

    def change(self, step: Step) -> Change:
        own = (
            self._tables.get(step, lambda: jax.device_put(self._derived_tables(step))) if step.calibration else Tables()
        )
        return Change(step.recipe.shaping.basis, step.seed, own)

    def saved_tables(self, steps: Iterable[Step]) -> dict[str, np.ndarray]:
        """The steps' tables, named so that `add` finds them again."""
        saved: dict[str, np.ndarray] = {}
        for step in (step for step in steps if step.calibration):
            own = {"saved": np.ones(1, np.uint8), **self.change(step).tables._asdict()}
            saved |= {
                f"{step.key}/{name}": np.array(table, order="C") for name, table in own.items() if table is not None
            }
        return saved

    def _key(self, step: Step, first: int) -> Array | None:
        if not step.recipe.format.stochastic:
            return None
        return jax.random.fold_in(jax.random.key(step.seed), zlib.crc32(f"{step[:3]} {first}".encode()))

    def flowing(self, step: Step, first_chunk: int, x: Array, counted: bool = False) -> tuple[Array, Array | None]:
        """K, V, Q or an input as it is read back."""
        return tokens.round_trip(step.recipe, self.change(step), self._key(step, first_chunk), x, counted)

    def _input_model(self, step: Step) -> weights.InputModel:
        recipe, source = step.recipe, self._source(step)
        if not (recipe.imatrix or recipe.gptq):
            return weights.InputModel()
        arguments = recipe.shaping, bool(recipe.gptq), self.change(step), self._statistics(step, *source)
        return self._inputs.get(
            (source, *arguments[:2], step.seed, step.calibration), lambda: weights.input_model(*arguments)
        )

    def _entered(self, step: Step, name: str) -> Array:
        return self.change(step).enter(self.model.load(f"layers.{step.layer}.{name}.weight"))

    def _fused_peak(self, step: Step) -> Array | None:
        """An engine runs fused weights under one tensor scale, so that scale covers them all."""
        fused = self.architecture.fused_with(step.layer, step.name)
        if not step.recipe.format.tensor_scale or step.recipe.separate_scales or len(fused) == 1:
            return None
        first = step._replace(name=fused[0])
        if first not in self._peaks:
            self._peaks[first] = jnp.stack([_finite_peak(self._entered(step, name)) for name in fused]).max()
        return self._peaks[first]

    def encoded(self, step: Step) -> tuple[codec.Encoded, Array]:
        """A block weight's codes, in the step's basis, and the codec's losses."""

        def encode() -> tuple[codec.Encoded, Array]:
            guide = codec.Guide(self._fused_peak(step), None, self._key(step, 0))
            return weights.encode(step.recipe, self._entered(step, step.name), guide, self._input_model(step))

        return self._codes.get(step, encode) if step.recipe.gptq or step.recipe.format.searches else encode()

    def decoded(self, step: Step) -> tuple[Array, Array]:
        """The block weight that the step leaves, in the model's basis, and the codec's losses."""
        encoded, losses = self.encoded(step)
        shape = self.architecture.linear_shape(step.layer, step.name)
        return self.change(step).leave(codec.decode(step.recipe.format, encoded, shape)), losses

    def weight(self, step: Step) -> Quantized:
        def make() -> Quantized:
            values, losses = self.decoded(step)
            return Quantized(
                values, metrics.tally(self.model.load(f"layers.{step.layer}.{step.name}.weight"), values, losses)
            )

        return self._decoded.get(step, make)

    def table_rows(self, step: Step) -> Callable[[int, int], Array]:
        """The unquantized embedding or head, by (start, stop)."""
        return functools.partial(self.model.load_rows, EMBEDDING if step.site == "embedding" else self.model.head_name)

    def table_guide(self, step: Step, start: int) -> codec.Guide:
        """For the embedding's or head's rows from `start`. A tensor scale covers the whole table."""
        if step.recipe.format.tensor_scale and step not in self._peaks:
            parts = (
                self.change(step).enter(self.table_rows(step)(*span)) for span in decoder.vocabulary_slices(self.model)
            )
            self._peaks[step] = jnp.stack([_finite_peak(part) for part in parts]).max()
        # A tied table is one tensor, so both of its uses draw the same noise.
        return codec.Guide(self._peaks.get(step), None, self._key(step._replace(site="embedding"), start))

    def table_slice(self, step: Step, start: int, stop: int) -> Quantized:
        """Rows of the quantized embedding or head."""

        def make() -> Quantized:
            tall, change = step.recipe.format.tile(1)[0], self.change(step)
            first = start // tall * tall
            x = self.table_rows(step)(first, min(-(-stop // tall) * tall, self.architecture.vocabulary))
            y, losses = codec.inspect(step.recipe.format, change.enter(x), self.table_guide(step, first))
            own = slice(start - first, stop - first)
            values = change.leave(y[own])
            # A tile that reaches into the next slice counts there.
            counted = losses if stop == self.architecture.vocabulary else losses[:, : own.stop // tall]
            return Quantized(values, metrics.tally(x[own], values, counted))

        return self._decoded.get((step, start), make)
