"""Where an export goes: checked before any long work, and written whole or not at all."""

import shutil
from pathlib import Path
from typing import NamedTuple

from mxlab import files
from mxlab.engine import memory
from mxlab.errors import InputError
from mxlab.exports import compressed_folder, gguf_architecture, gguf_file, gguf_keys, gguf_tensors, tensors
from mxlab.models import special_tokens
from mxlab.models.model import Model
from mxlab.plans import llama_cpp
from mxlab.plans.placements import Configuration, Placement
from mxlab.sites import CACHE_SITES
from mxlab.tasks.experiment import Experiment


def _without_llama_cpp_cache(model: Model, placements: tuple[Placement, ...]) -> tuple[Placement, ...]:
    """llama.cpp's own caches are chosen by its flags, and need no place in the file."""
    caches = [llama_cpp.cache(model.architecture, name) for name in (*llama_cpp.CACHE_TYPES, "f16")]
    by_flag = set()
    for site in CACHE_SITES:
        given = {placed.slot: placed.recipe.text for placed in placements if placed.site == site}
        if any(given == {slot: text for slot, text in cache.items() if slot.site == site} for cache in caches):
            by_flag.add(site)
    others = tuple(placed for placed in placements if placed.site not in by_flag)
    has_keys = any(placed.site == "k" and placed.recipe.text != "f16" for placed in set(placements) - set(others))
    if has_keys and gguf_file.architecture_name(model, others) != model.architecture.family:
        raise InputError("a Qwen2 file with tensor scales runs as Llama, whose K has another order than this plan's")
    return others


def is_gguf(out: str) -> bool:
    return out.lower().endswith(".gguf")


class Exported(NamedTuple):
    path: Path
    report: list[str]

    def __str__(self) -> str:
        return "\n".join([f"Wrote {self.path}", *self.report])


class Destination:
    """A .gguf file, or else a compressed-tensors folder."""

    def __init__(self, experiment: Experiment, out: str) -> None:
        self.experiment, self.model, self.is_gguf = experiment, experiment.model, is_gguf(out)
        self.path = Path(out).expanduser()

    def stored(self, label: str, placements: tuple[Placement, ...]) -> Configuration:
        """What the file holds of these placements, as it holds them."""
        if self.is_gguf:
            placements = _without_llama_cpp_cache(self.model, placements)
            placements = tuple(gguf_tensors.in_column_order(self.model.architecture, own) for own in placements)
        if not placements:
            raise InputError("these recipes quantize no weights")
        return Configuration(label, placements=placements)

    def prepared(self, configuration: Configuration) -> tensors.Prepared:
        """Refuses what the engine wouldn't run as it was measured."""
        experiment, chooses_bos = self.experiment, self.experiment.options.bos is not None
        if self.is_gguf:
            by_tensor = tensors.by_tensor(self.model, configuration, gguf_file.TARGET)
            return gguf_file.prepare(
                experiment.quantizers, by_tensor, gguf_keys.bos(experiment.bos) if chooses_bos else {}
            )
        by_tensor = tensors.by_tensor(self.model, configuration, compressed_folder.TARGET)
        if chooses_bos and experiment.bos != special_tokens.bos(self.model):
            raise InputError("vLLM adds BOS as the folder's tokenizer does, so it would ignore this choice of bos")
        return compressed_folder.prepare(experiment.quantizers, by_tensor)

    def claim(self, byte_count: float) -> None:
        """Refuse a place that is taken, or whose disk lacks this much room."""
        if self.is_gguf or not self.path.is_dir() or any(self.path.iterdir()):
            files.new_file(self.path)
        if byte_count > (free := shutil.disk_usage(folder := self.path.absolute().parent).free):
            raise InputError(
                f"this export needs about {byte_count / memory.GB:.1f} GB of disk in {folder}, and "
                f"{free / memory.GB:.1f} GB is free; make room, or give an out on another disk"
            )

    def write(self, prepared: tensors.Prepared) -> None:
        with (
            self.experiment.setup.working("writing", len(self.model.tensors)) as bar,
            files.replacing(self.path.absolute()) as temporary,
        ):
            for count in prepared.write(temporary):
                bar.update(min(count, bar.total - bar.n))
            self.model.check_unchanged()
            # Another run may have taken the place meanwhile.
            self.claim(0)

    def notes(self, configuration: Configuration) -> list[str]:
        """Where a program runs the export otherwise than it was measured."""
        experts = [placed.recipe.format for placed in configuration.placements if ".experts." in placed.name]
        is_misread = any(fmt.tensor_scale or self.model.architecture.family == "gemma4" for fmt in experts)
        if is_misread and not self.is_gguf:
            return ["Run this folder in vLLM: transformers 5.27 misreads experts that are packed like these."]
        notes = []
        if self.is_gguf and gguf_architecture.moves_rope(self.model.architecture):
            notes.append("llama.cpp rounds the range of this model's YaRN scaling, in any file. That adds a little KL.")
        if self.model.channel_order:
            notes.append(
                "Its channels are in a new order, so the original's LoRA adapters, control vectors and projectors "
                "don't fit it. --keep-channels writes a file that they fit."
            )
        return notes
