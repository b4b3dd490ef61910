"""The options of the commands that run a model, defined once for Python, the command line and sweep files."""

import dataclasses
import decimal
import math
import os
import re
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self, SupportsFloat

from mxlab import files
from mxlab.errors import InputError, unknown
from mxlab.sites import SITE

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M"
METHODS = ("measure", "predict", "both", "frontier")
MAX_SEED = 2**31 - 1
DEFINE_HELP = "Your own formats, steps and roundings: a .py script to run, or a .toml file of [formats.NAME] tables."
Words = tuple[str, ...]


def option(kind: str, default: Any, help: str, **limits: Any) -> Any:
    """`kind` is text, path, words (split at commas), paths, whole, wholes, number, bytes, flag, switch (a flag with a
    --no- form), layers, address or object (Python and files only).
    """
    return field(default=default, metadata={"kind": kind, "help": help, **limits})


def _recipes(what: str) -> Any:
    return option("words", (), f"Recipes for {what}, separated by commas.")


def _text(name: str, value: Any) -> str:
    if not isinstance(value, str | os.PathLike) or not str(value).strip():
        raise InputError(f"{name} must be text, not {value!r}")
    return os.fspath(value)


def _several(value: Any) -> list[Any]:
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str | Mapping) else [value]


def _byte_count(name: str, value: Any) -> int:
    match = re.fullmatch(
        r"([0-9]+(?:\.[0-9]*)?(?:e\+?[0-9]{1,2})?)\s*(?:([kmgt])(i?)b|b|bytes)?", str(value).strip().lower()
    )
    if not match:
        raise InputError(f"{name} must be a number of bytes, or a size such as 900MB, 4.2GB or 4GiB; not {value!r}")
    return int(decimal.Decimal(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " "))


def checked(
    name: str, value: Any, kind: str, choices: Words = (), least: float = 0, most: float = 2**24, **_: Any
) -> Any:
    if kind == "words":
        words = [word.strip() for item in _several(value) for word in _text(name, item).split(",")]
        if not any(words) and value != ():
            raise InputError(f"{name} is empty; list something or leave it out")
        return tuple(dict.fromkeys(filter(None, words)))
    if kind == "paths":
        return tuple(item if hasattr(item, "rules") else _text(name, item) for item in _several(value))
    if kind == "bytes":
        return _byte_count(name, value)
    if kind == "wholes":
        items = (word for item in _several(value) for word in (item.split(",") if isinstance(item, str) else [item]))
        return tuple(dict.fromkeys(checked(name, item, "whole", least=least, most=most) for item in items))
    if kind in ("whole", "number"):
        value = float(value) if isinstance(value, str) and re.fullmatch(r"\s*[0-9]+(\.[0-9]+)?\s*", value) else value
        if isinstance(value, bool) or not isinstance(value, SupportsFloat) or not math.isfinite(value):
            raise InputError(f"{name} must be a number, not {value!r}")
        if kind == "whole" and not (float(value).is_integer() and least <= float(value) <= most):
            raise InputError(f"{name} must be a whole number from {least} to {most}, not {value}")
        if kind == "number" and float(value) <= 0:
            raise InputError(f"{name} must be above zero, not {value}")
        return int(float(value)) if kind == "whole" else float(value)
    if kind in ("flag", "switch") and not isinstance(value, bool):
        raise InputError(f"{name} must be true or false, not {value!r}")
    if kind == "layers":
        return ",".join(map(str, _several(value)))
    if choices:
        value = _text(name, value).strip().lower()
        if value not in choices:
            raise unknown(name, value, choices)
    return _text(name, value) if kind in ("text", "path") else value


@dataclass(frozen=True)
class ModelOptions:
    model: str = option("path", DEFAULT_MODEL, "A hub id, a folder of safetensors, or a GGUF file.")
    text: str | None = option("path", None, "A UTF-8 file to score, or wikitext2. By default, the bundled text.")
    context: int = option("whole", 512, "Tokens in a chunk. The second half of each is scored.", least=4)
    chunks: int = option("whole", 8, "Chunks of text.", least=1)
    device: str | None = option("text", None, "cpu, gpu, tpu, or one device such as gpu:1. By default, JAX's choice.")
    bos: bool | None = option(
        "switch", None, "Start each chunk with the BOS token, or don't. By default, as the model's own runtime does."
    )
    quiet: bool = option("flag", False, "Show no progress bars.")

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Self:
        known = {part.name: part.metadata for part in dataclasses.fields(cls)}
        for name in given:
            if name not in known:
                raise unknown("option", name, known)
        return cls(**{name: checked(name, value, **known[name]) for name, value in given.items() if value is not None})

    def command(self, verb: str) -> str:
        """The command line with these options."""
        words = ["mxlab", verb]
        for part in dataclasses.fields(self):
            value, kind, flag = getattr(self, part.name), part.metadata["kind"], f"--{part.name.replace('_', '-')}"
            if (
                (value == part.default and part.name != "model")
                or kind == "object"
                or part.name in ("quiet", "scheduler")
            ):
                continue
            for item in (
                value if kind == "paths" else [",".join(map(str, value)) if kind in ("words", "wholes") else value]
            ):
                if kind in ("flag", "switch"):
                    words.append(flag if value else flag.replace("--", "--no-"))
                else:
                    words += [flag, str(getattr(item, "name", item))]
        return shlex.join(words)


@dataclass(frozen=True)
class RunOptions(ModelOptions):
    calibration: str | None = option(
        "path",
        None,
        "Text for calibrated steps, wikitext2, or generated for the model's own. By default, a bundled text.",
    )
    calibration_chunks: int = option("whole", 32, "The most chunks of 512 tokens to calibrate on.", least=1)
    seed: int | None = option(
        "whole",
        None,
        "For random signs, stochastic rounding and predictions. By default, a plan's own or 0.",
        most=MAX_SEED,
    )
    cache_tokens: int | None = option(
        "whole",
        None,
        "The cached tokens that calibrated tables are spread over. By default, the context.",
        least=1,
        most=2**40,
    )
    dtype: str = option("text", "float32", "The operands of linear layers.", choices=("float32", "bfloat16"))
    formats: Mapping[str, Any] | None = option("object", None, "Formats of your own, by name.")
    define: str | None = option("path", None, DEFINE_HELP)
    out: str | None = option("text", None, "The folder for results, and for what a resumed run needs.")


SiteOptions: Any = dataclasses.make_dataclass(
    "SiteOptions", [(name, Words, _recipes(site.meaning)) for name, site in SITE.items()], frozen=True
)


@dataclass(frozen=True)
class SweepOptions(SiteOptions, RunOptions):
    model: Any = option(
        "paths", (DEFAULT_MODEL,), "A hub id, a folder of safetensors, or a GGUF file. May be repeated."
    )
    seed: Any = option(
        "wholes",
        (),
        "For random signs, stochastic rounding and predictions, separated by commas. By default, a plan's own or 0.",
        most=MAX_SEED,
    )
    kv: Words = _recipes("keys and values alike")
    base: Any = option("paths", (), "A plan, preset or quantized checkpoint that the sites are crossed on top of.")
    plan: tuple[Any, ...] = option("paths", (), "A plan file or a preset's name. May be repeated.")
    against: Words = option("paths", (), "A quantized checkpoint of the same model to score. May be repeated.")
    method: str = option("text", "measure", "measure, predict, both or frontier.", choices=METHODS)
    scheduler: Any = option("address", None, "The address of a dask.distributed scheduler to measure on.")

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Self:
        options: Self = super().parse(given)
        if not options.model or len(options.base) > 1:
            raise InputError("a sweep takes at least one model, and at most one base")
        return options

    def runs(self) -> list[Self]:
        """The options with one model and one seed, or None, in place of each list."""
        models = dict.fromkeys(_text("model", model) for model in self.model)
        return [dataclasses.replace(self, model=model, seed=seed) for model in models for seed in self.seed or [None]]


@dataclass(frozen=True)
class OptimizeOptions(RunOptions):
    kv_bits: float | None = option("number", None, "The cache's budget, in bits per value.")
    weight_bits: float | None = option("number", None, "The linear layers' budget, in bits per value.")
    max_kl: float | None = option("number", None, "Find the smallest plan whose KL stays under this.")
    target: str = option("text", "kv", "What --max-kl shrinks: kv, weights or both.", choices=("kv", "weights", "both"))
    candidates: Words = _recipes("the search to choose among")
    engine: str = option(
        "text",
        "any",
        "Only recipes that this can run: any, llama.cpp, or hardware for MX and NVFP4 formats.",
        choices=("any", "llama.cpp", "hardware"),
    )
    uniform: bool = option("flag", False, "One recipe for all layers of a site.")


@dataclass(frozen=True)
class ExportOptions(RunOptions):
    out: str | None = option("text", None, "A .gguf file, or a folder for compressed-tensors.")
    calibration: str | None = option(
        "path",
        None,
        "Text to calibrate on, wikitext2, or generated for the model's own. By default, "
        "generated under --like and --size, and otherwise a bundled text.",
    )
    like: str | None = option(
        "text", None, "The best file no larger than this mix, such as q4_k_m; or nvfp4 or mxfp4 for a folder."
    )
    size: int | None = option("bytes", None, "The best GGUF file no larger than this, such as 4.2GB.")
    keep_channels: bool = option(
        "flag", False, "Under --like and --size, keep the order of channels that LoRA adapters and projectors expect."
    )
    weights: Words = option("words", (), "The recipe for the blocks' linear layers.")
    embedding: Words = option("words", (), "The recipe for the token embedding, and for a head tied to it.")
    head: Words = option("words", (), "The recipe for the output layer. A tied one then becomes a tensor of its own.")
    layer_embedding: Words = option("words", (), "The recipe for Gemma 4's second token embedding.")
    plan: tuple[Any, ...] = option("paths", (), "A plan file or a preset's name.")


@dataclass(frozen=True)
class CaptureOptions(ModelOptions):
    chunks: int = option("whole", 1, "Chunks of text.", least=1)
    layers: str | None = option("layers", None, "Layers such as 0,4-7,-1. By default, all.")
    tensors: Words = option(
        "words", (), "Names such as k, mlp.hidden or k_proj.weight. By default, q, k, v and all inputs."
    )
    store: str = option("text", "float32", "The type in the file.", choices=("float32", "bfloat16"))
    out: str | None = option("text", None, "The .safetensors file to write.")


def from_file(path: Path) -> dict[str, Any]:
    """A sweep file's options. A file that they name is looked for beside it first."""
    given: dict[str, Any] = {}
    kinds = {part.name: part.metadata["kind"] for part in dataclasses.fields(SweepOptions)}

    def beside(name: Any) -> Any:
        return (
            str(path.parent / name) if name and isinstance(name, str) and os.path.exists(path.parent / name) else name
        )

    for key, value in files.read_toml(path).items():
        name = key.replace("-", "_")
        if name in given:
            raise InputError(f"{path} sets {name} twice")
        kind = kinds.get(name)
        given[name] = (
            beside(value) if kind == "path" else list(map(beside, _several(value))) if kind == "paths" else value
        )
    if not given:
        raise InputError(f"{path} sets no options")
    if "rule" in given:
        raise InputError(f"{path} is a plan, and not a sweep file; give it after --plan")
    return given


def is_script(path: str | os.PathLike[str]) -> bool:
    return Path(path).suffix.lower() == ".py"


def definitions_in(path: Path) -> dict[str, Any]:
    formats = from_file(path).get("formats")
    if not (formats and isinstance(formats, dict)):
        raise InputError(f"{path} has no [formats.NAME] table")
    return formats


def with_file(first: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """The options given, over those of a sweep file if `first` names one; otherwise `first` is the model."""
    if not (isinstance(first, str | os.PathLike) and os.fspath(first).lower().endswith(".toml")):
        return dict(given) if first is None else {"model": first, **given}
    stored = from_file(Path(first).expanduser())
    given = {name: value for name, value in given.items() if value is not None}
    # A scheduler can send its client any code.
    if "scheduler" in stored or is_script(str(stored.get("define"))):
        name = "scheduler" if "scheduler" in stored else "define"
        raise InputError(f"{first} sets {name}, and a file never runs code; remove that, and give --{name} yourself")
    replaced = ({"k", "v"} if "kv" in given else set()) | ({"kv"} if {"k", "v"} & set(given) else set())
    return {name: value for name, value in stored.items() if name not in replaced} | given
