"""The best file that a stock engine runs, no larger than a known mix or a given size."""

import math
from collections import Counter
from dataclasses import replace

import numpy as np

from mxlab import intervals, text
from mxlab.engine import curvature, memory, table_order
from mxlab.engine.store import Store
from mxlab.errors import InputError, unknown
from mxlab.models import decoder
from mxlab.models.architecture import RATES
from mxlab.options import ExportOptions
from mxlab.plans import mixes, presets, stock
from mxlab.plans.placements import Configuration, resolve
from mxlab.plans.rules import Plan
from mxlab.plans.sizes import geometry_at
from mxlab.plans.slots import slots
from mxlab.results.display import figure
from mxlab.tasks.best_types import TypeChoice
from mxlab.tasks.destination import Destination, Exported, is_gguf
from mxlab.tasks.experiment import Experiment

FOLDERS = ("nvfp4", "mxfp4")
MIXES = (*mixes.USUAL, *presets.ROCM_MIXES)
# Another writer's header may be this much shorter than ours.
HEADER_MARGIN = 2048
# The most that a key adds to a header beside its values, with padding.
KEY_BYTES = 96
UNFINISHED = ".unfinished"


def _checked_name(options: ExportOptions) -> str | None:
    assert options.out
    name = options.like and presets.canonical(options.like.strip())
    if name and name not in (*MIXES, *FOLDERS):
        raise unknown("mix", name, (*MIXES, *FOLDERS))
    if name in FOLDERS and is_gguf(options.out):
        raise InputError(f"like={name} writes a folder for vLLM; for a .gguf file name a mix, such as q4_k_m")
    if name not in FOLDERS and not is_gguf(options.out):
        raise InputError(f"{f'like={name}' if name else 'size'} writes a GGUF file, so out must end in .gguf")
    return name


def _everywhere(experiment: Experiment, name: str, recipe: str) -> Plan:
    """But for a delta net's two projections to one value a head, which are too narrow for vLLM's 4-bit kernels."""
    linears = (slot for slot in slots(experiment.architecture, "weights") if not slot.name.endswith(RATES))
    return presets.plan_for(name, experiment.architecture, dict.fromkeys(linears, recipe))


def _uncalibrated(experiment: Experiment, plan: Plan) -> Configuration:
    """Enough to size and check a plan, before there is any calibration text."""
    return Configuration(plan.name, placements=resolve(experiment.architecture, plan, experiment.seed))


def _mix_within(experiment: Experiment, size: int) -> Plan:
    """The largest of llama-quantize's usual mixes that is no larger, or else its smallest."""
    plans = [presets.preset(name, experiment.architecture) for name in mixes.USUAL if name not in ("q4_0", "mxfp4_moe")]
    sizes = [experiment.sizes.of(_uncalibrated(experiment, plan))["file_bytes"] for plan in plans]
    return plans[sizes.index(max((own for own in sizes if own <= size), default=min(sizes)))]


class _Export:
    def __init__(self, options: ExportOptions) -> None:
        """Makes every check that needs no long work."""
        assert options.out
        name, self.experiment = _checked_name(options), Experiment(options)
        experiment, self.destination = self.experiment, Destination(self.experiment, options.out)
        if name in FOLDERS:
            self.plain, self.choice = _everywhere(experiment, name, name), None
        else:
            self.plain = (
                presets.preset(name, experiment.architecture) if name else _mix_within(experiment, options.size or 0)
            )
            self.choice = TypeChoice(experiment.architecture, self.plain)
        self.may_reorder = bool(self.choice) and not options.keep_channels and table_order.may_pay(experiment.model)
        self.plain_bytes = self.destination.prepared(_uncalibrated(experiment, self.plain)).byte_count()
        self.size = self.plain_bytes - HEADER_MARGIN if options.size is None else options.size
        if self.choice:
            order_bytes = 4 * experiment.architecture.width + KEY_BYTES if self.may_reorder else 0
            self.others = self.plain_bytes - self.choice.plain_bytes + order_bytes
            least = self.others + self.choice.least_bytes
            if options.size is not None and options.size < least:
                raise InputError(
                    f"a size of {options.size:,} bytes is out of reach: the least possible here is {least:,}"
                )
            self.size = max(self.size, least)
        self._make_room()

    def _make_room(self) -> None:
        experiment, setup, path = self.experiment, self.experiment.setup, self.destination.path.absolute()
        passes = memory.needed_bytes(setup, experiment.chunks.shape, None)
        memory.require(setup, passes + memory.curvature_bytes(setup), "run it on a machine with more")
        store = Store(path.with_name(path.name + UNFINISHED))
        tokens = experiment.options.calibration_chunks * experiment.calibration_context
        # A code waits in a byte of its own.
        pieces = curvature.disk_bytes(experiment.architecture, tokens) + 1.2 * experiment.model.parameters
        self.destination.claim(min(self.size, 2.1 * experiment.model.parameters) + pieces - store.byte_count)
        setup.store = store

    def plain_kl(self) -> np.ndarray:
        experiment = self.experiment
        plain = self.destination.stored(self.plain.name, experiment.placements(self.plain))
        return next(experiment.measurer.measure([plain], experiment.chunks))["kl"]

    def reorder(self) -> None:
        """Go on with the same model in another order of channels, if one is better."""
        setup, chunks = self.experiment.setup, self.experiment.calibration_chunks
        if (model := table_order.reordered(setup, chunks)) is not setup.model:
            self.experiment = Experiment(self.experiment.options, model=model, store=setup.store)
            self.experiment.calibration_chunks = chunks
            self.destination = Destination(self.experiment, str(self.destination.path))

    def best_plan(self) -> Plan:
        experiment = self.experiment
        if self.choice is None:
            return _everywhere(experiment, "best", stock.best_recipe(self.plain.name))
        calibration = experiment.quantizers.fitter.calibration(experiment.calibration_name())
        return self.choice.best(calibration, self.size - self.others)

    def round(self, configuration: Configuration) -> None:
        """Each weight's codes wait in the store, for measuring and for writing."""
        quantizers, architecture = self.experiment.quantizers, self.experiment.architecture
        guided = [placed for placed in configuration.placements if placed.recipe.rounding]
        sizes = [math.prod(geometry_at(architecture, placed.slot, placed.recipe).shape) for placed in guided]
        quantizers.fitter.calibrate(guided)
        with quantizers.setup.working("rounding", sum(sizes)) as bar:
            for placed, size in zip(guided, sizes, strict=True):
                if placed.site == "weights":
                    quantizers.linear.encoded(placed)
                else:
                    for span in decoder.vocabulary_slices(quantizers.model):
                        quantizers.vocabulary.encoded(placed, *span)
                bar.update(size)

    def report(self, best: Configuration, byte_count: int, theirs: np.ndarray) -> list[str]:
        experiment, architecture, name = self.experiment, self.experiment.architecture, self.plain.name
        ours = next(experiment.measurer.measure([best], experiment.chunks))["kl"]
        values = Counter[str]()
        for placed in best.placements:
            if not (placed.site == "head" and architecture.tied):
                values[placed.recipe.name] += math.prod(geometry_at(architecture, placed.slot, placed.recipe).shape)
        shares = ", ".join(f"{own} {count / values.total():.0%}" for own, count in values.most_common())
        rival = f"{name.upper()} with an imatrix, as mxlab encodes it" if name in mixes.USUAL else f"Plain {name}"
        known = experiment.provenance()
        source = "written by the model" if known["calibration"] == text.GENERATED else f"of {known['calibration']}"
        return [
            f"  This export: KL {_with_error(ours)} in {byte_count:,} bytes",
            f"  {rival}: KL {_with_error(theirs)} in {self.plain_bytes:,} bytes",
            f"Types by share of the weights: {shares}.",
            f"KL is from the {known['baseline']} model, on {experiment.chunks.size:,} tokens of {known['text']}.",
            f"Calibration took {experiment.calibration_chunks.size:,} other tokens, {source}.",
        ]


def _with_error(kl: np.ndarray) -> str:
    error = intervals.error_of_mean(kl)
    return figure(kl.mean()) + (f" ± {figure(error)}" if math.isfinite(error) else "")


def run(options: ExportOptions) -> Exported:
    """Finished pieces wait beside `out` until it is written, so that the same command goes on after a kill."""
    export = _Export(replace(options, calibration=options.calibration or text.GENERATED))
    plain_kl = export.plain_kl()
    if export.may_reorder:
        export.reorder()
    experiment, destination = export.experiment, export.destination
    best = destination.stored("best", experiment.placements(export.best_plan()))
    prepared = destination.prepared(best)
    export.round(best)
    lines = export.report(best, prepared.byte_count(), plain_kl)
    destination.write(prepared)
    experiment.setup.store.remove()
    return Exported(destination.path, lines + destination.notes(best))
