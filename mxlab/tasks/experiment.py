"""A model and its text, ready to turn plans into configurations and run them."""

import functools
import importlib.metadata
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

import mxlab
from mxlab import files, text
from mxlab.engine import writing
from mxlab.engine.fitting import Fitter
from mxlab.engine.measure import Measurer
from mxlab.engine.predict import Predictor
from mxlab.engine.quantizers import Quantizers
from mxlab.engine.setup import Setup, find_devices
from mxlab.engine.store import NUMERICS_VERSION, Store
from mxlab.errors import InputError, unknown
from mxlab.models import special_tokens
from mxlab.models.model import Model, open_model
from mxlab.options import RunOptions
from mxlab.plans import presets
from mxlab.plans.files import open_plan
from mxlab.plans.placements import UNSET, Configuration, Placement, resolve
from mxlab.plans.rules import Calibrated, Plan, Rule
from mxlab.plans.sizes import Sizes
from mxlab.plans.slots import Slot, heads_at, slots
from mxlab.recipes.definitions import Definitions, given_by
from mxlab.recipes.parse import parse_recipe
from mxlab.results import folder
from mxlab.results.labels import PADDED, label_of
from mxlab.results.schema import MIXED, NONE

CALIBRATION_CONTEXT = 512
MAX_CONFIGURATIONS, MAX_CELLS = 20_000, 2_000_000
Combinations = list[dict[str, str]]


def crossed(lists: Mapping[str, Sequence[str]]) -> Combinations:
    """Every combination of the sites' recipes. "kv" sets K and V together."""
    lists = {name: recipes for name, recipes in lists.items() if recipes}
    if "kv" in lists and {"k", "v"} & set(lists):
        raise InputError("kv sets both K and V, so it can't stand beside k or v")
    count = math.prod(map(len, lists.values()))
    cells = math.prod((len(recipes) + 1) ** len(name if name == "kv" else "-") for name, recipes in lists.items())
    if count > MAX_CONFIGURATIONS or cells > MAX_CELLS:
        raise InputError(
            f"these lists make {count} configurations; a sweep takes up to {MAX_CONFIGURATIONS}, or 1400 of kv"
        )
    points = (zip(lists, point, strict=True) for point in itertools.product(*lists.values())) if lists else ()
    return [{site: recipe for name, recipe in point for site in (name if name == "kv" else [name])} for point in points]


class Experiment:
    def __init__(
        self,
        options: RunOptions,
        with_text: bool = True,
        on_cluster: bool = False,
        defined: Definitions | None = None,
        model: Model | None = None,
        store: Store | None = None,
    ) -> None:
        """Experiments may share an open `model`, and a `store` of finished pieces."""
        self.options, self.seed = options, options.seed or 0
        self.defined = defined or given_by(options.formats, options.define)
        devices = find_devices(None if on_cluster else options.device)
        self.model: Model = model or open_model(options.model)
        self.architecture = self.model.architecture
        self.sizes = Sizes(self.model, options.context, options.cache_tokens)
        self.chunks = np.zeros((0, options.context), np.int32)
        if with_text:
            self.chunks = text.evaluation_chunks(self.model, options.text, options.context, options.chunks, self.bos)
        self.setup: Setup = Setup(self.model, store or Store(), devices, options.dtype, options.quiet)
        self.quantizers = Quantizers(Fitter(self.setup))
        self.measurer, self.predictor = Measurer(self.quantizers), Predictor(self.quantizers, self.chunks, self.seed)
        self.out = Path(options.out).expanduser() if options.out else None
        self._calibration = ""
        if options.calibration not in (None, text.GENERATED):
            self.calibration_chunks  # noqa: B018

    @functools.cached_property
    def bos(self) -> int | None:
        return special_tokens.bos(self.model, self.options.bos)

    def adopt_seed(self, plans: Iterable[Plan]) -> None:
        """A run that was given no seed takes the one that its plans were made with, if they agree."""
        seeds = {plan.seed for plan in plans if plan.seed is not None}
        if self.options.seed is None and len(seeds) == 1 and not self.predictor.held:
            self.seed = self.predictor.seed = seeds.pop()

    @property
    def calibration_context(self) -> int:
        # A longer context than this would leave few chunks, and would not change the statistics much.
        return min(CALIBRATION_CONTEXT, self.architecture.max_context)

    def calibration_text(self, context: int, most: int) -> np.ndarray:
        source, count = self.options.calibration, self.options.calibration_chunks
        if source != text.GENERATED:
            return text.calibration_chunks(self.model, source, self.chunks, context, most, self.bos)
        tokens = writing.written(self.setup, self.calibration_context, count, self.bos, self.seed).reshape(-1).tolist()
        return text.apart_from(self.chunks, text.chunked(tokens, self.bos, context), "the generated text")[:most]

    @functools.cached_property
    def calibration_chunks(self) -> np.ndarray:
        return self.calibration_text(self.calibration_context, self.options.calibration_chunks)

    def calibration_name(self) -> str:
        """How placements refer to the run's own calibration text. From now on it counts among the settings."""
        self._calibration = self._calibration or self.quantizers.fitter.add(Calibrated(self.calibration_chunks, {}))
        return self._calibration

    def placements(self, plan: Plan) -> tuple[Placement, ...]:
        seed = plan.seed if self.options.seed is None and plan.seed is not None else self.seed
        placements = resolve(self.architecture, plan, seed)
        if not any(placed.calibration == UNSET for placed in placements):
            return placements
        if plan.calibrated is None:
            name, saved = self.calibration_name(), ""
        elif text.overlaps(plan.calibrated.tokens, self.chunks).any():
            raise InputError(
                f"plan {plan.name} was calibrated on part of the text that would be scored; give another text"
            )
        else:
            name, saved = self.quantizers.fitter.add(plan.calibrated), plan.calibrated.tables_hash
        return tuple(own._replace(calibration=name, saved=saved) if own.calibration else own for own in placements)

    def rules(self, recipes: Mapping[str, str]) -> tuple[Rule, ...]:
        """For one recipe at each of these sites."""
        # Only the head's "none" says anything: that it doesn't follow a tied embedding.
        given = {site: recipe for site, recipe in recipes.items() if recipe != NONE or site == "head"}
        return tuple(Rule(site, parse_recipe(recipe, site, self.defined)) for site, recipe in given.items())

    def overridden(self, plan: Plan, recipes: Mapping[str, str]) -> Plan:
        """The plan with these recipes in place of its own at their sites."""
        replaced = {*recipes, "head"} if "embedding" in recipes and self.architecture.tied else set(recipes)
        return replace(plan, rules=(*(rule for rule in plan.rules if rule.site not in replaced), *self.rules(recipes)))

    def uniform(self, recipes: Mapping[str, str]) -> Configuration:
        """The configuration with one recipe at each of these sites."""
        plan = Plan("", self.rules(recipes))
        tied = {"head": recipes["embedding"]} if self.architecture.tied and "embedding" in recipes else {}
        label = label_of(recipes)
        if tied and tied["head"] != NONE and recipes.get("head") == NONE:
            label += " head=none"
        return self._marked(Configuration(label, tied | dict(recipes), self.placements(plan), dict(recipes)))

    def plan(self, given: str | Plan) -> Plan:
        """A plan for this model, from a file or a preset's name."""
        if isinstance(given, str):
            path, name = Path(given).expanduser(), presets.canonical(given)
            if name in presets.PRESETS and not (path.is_file() or (path / files.PLAN).is_file()):
                return replace(presets.preset(name, self.architecture), name=given)
            if not (path.suffix or path.exists() or len(path.parts) > 1):
                raise unknown("preset", given, presets.PRESETS)
            given = open_plan(given, self.defined)
        given.check_model(self.model.name, self.model.fingerprint)
        return given

    def _heads_in(self, some: Iterable[Slot]) -> int:
        return sum(heads_at(self.architecture, slot) for slot in some)

    def planned(self, plan: Plan) -> Configuration:
        chosen, columns = plan.recipes(self.architecture), {}
        for site in {slot.site for slot in chosen}:
            own = [slot for slot in chosen if slot.site == site]
            covers_all = self._heads_in(own) == self._heads_in(slots(self.architecture, site))
            texts = {chosen[slot].text for slot in own} | (set() if covers_all else {NONE})
            columns[site] = texts.pop() if len(texts) == 1 else MIXED
        return self._marked(Configuration(f"plan={plan.name}", columns, self.placements(plan), {"plan": plan.name}))

    def _marked(self, configuration: Configuration) -> Configuration:
        if self.sizes.padded_sites(configuration):
            return replace(configuration, label=configuration.label + PADDED)
        return configuration

    def provenance(self) -> dict[str, Any]:
        options = self.options
        versions = {"mxlab": mxlab.__version__} | {
            name: importlib.metadata.version(name) for name in ("jax", "jaxlib", "numpy", "tokenizers")
        }
        return {
            "model": self.model.name,
            "baseline": self.model.baseline,
            "model_revision": self.model.revision,
            "model_fingerprint": self.model.fingerprint,
            "text": options.text or "the bundled model-written text",
            "token_hash": text.token_hash(self.chunks),
            "bos": "none" if self.bos is None else str(self.bos),
            "context": options.context,
            "cache_tokens": options.cache_tokens or options.context,
            "chunks": options.chunks,
            "calibration": (options.calibration or "the bundled model-written text") if self._calibration else "",
            "calibration_hash": self._calibration,
            "seed": self.seed,
            "dtype": options.dtype,
            "matmul_precision": "highest",
            "device": self.measurer.device_kind,
            "numerics_version": NUMERICS_VERSION,
            **{f"{name}_version": version for name, version in versions.items()},
        }

    def claim_out(self, writes: Iterable[str] = (), is_one_of_several: bool = False) -> None:
        """Take the out folder, if there is one, and keep finished pieces there."""
        if self.out:
            files.writable_folder(self.out)
            known = self.provenance()
            names = ["context", "chunks", "dtype", "device"]
            names += [] if is_one_of_several else ["model_fingerprint", "token_hash", "seed", "calibration_hash"]
            task = "sweep of several models or seeds" if is_one_of_several else "sweep"
            settings = {"task": task} | {name: known[name] for name in names if known[name] != ""}
            folder.claim(self.out, settings, writes)
            self.setup.store = Store(self.out / folder.PIECES)
