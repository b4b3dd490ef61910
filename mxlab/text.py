"""Text into chunks of tokens, by llama-perplexity's protocol."""

import hashlib
import io
import re
import zipfile
from pathlib import Path
from typing import IO

import huggingface_hub
import numpy as np

from mxlab.bundle import bundled
from mxlab.checkpoints.source import from_hub
from mxlab.errors import InputError
from mxlab.models.model import Model

WIKITEXT, GENERATED = "wikitext2", "generated"
_WIKITEXT_MEMBERS = {"evaluation": "wikitext-2-raw/wiki.test.raw", "calibration": "wikitext-2-raw/wiki.valid.raw"}
# Tokens this far before a cut in the text are the same as in the whole text.
CUT_MARGIN = 512
# A calibration chunk that repeats a run of this many evaluated tokens is left out.
OVERLAP = 32
# Files whose text lies inside records or markup, which a model would be scored on in its place.
_STRUCTURED_SUFFIXES = re.compile(
    r"\.(json|jsonl|ndjson|ipynb|csv|tsv|ya?ml|xml|html?|parquet|arrow|feather|pdf|rtf|docx?|odt|epub|xlsx?|zip|gz|zst)"
)
_STRUCTURED_STARTS = {
    "JSON": r'[\s\[]*\{\s*"[^"\n]*"\s*:|\s*\[\s*"[^\n]*"\s*[,\]]|\s*\[\s*(\d+\s*,\s*)+\d+\s*\]\s*(\n|$)',
    "PDF": r"%PDF-",
    "RTF": r"\{\\rtf",
    "HTML or XML": r"(?i)\s*<(!doctype html|html[ >]|\?xml )",
}


def _refuse_structured(source: str | None, start: str) -> None:
    suffix = _STRUCTURED_SUFFIXES.fullmatch(Path(source or "").suffix.lower())
    kinds = [kind for kind, pattern in _STRUCTURED_STARTS.items() if re.match(pattern, start)]
    if kind := suffix[1].upper() if suffix else next(iter(kinds), None):
        raise InputError(f"{source} holds {kind}, and mxlab reads plain text; save the text inside it as a .txt file")


def _open(source: str | None, role: str) -> IO[bytes]:
    if source is None:
        return bundled(f"data/{role}.txt").open("rb")
    if source == WIKITEXT:
        archive = from_hub("ggml-org/ci", huggingface_hub.hf_hub_download, "wikitext-2-raw-v1.zip", repo_type="dataset")
        with zipfile.ZipFile(archive) as members:
            return io.BytesIO(members.read(_WIKITEXT_MEMBERS[role]))
    return Path(source).expanduser().open("rb")


def _tokens(model: Model, source: str | None, role: str, wanted: int, bos: int | None) -> list[int]:
    """The text's first `wanted` tokens or all of them, after `bos` if there is one."""
    _refuse_structured(source, "")
    text, step = "", 5 * (wanted + CUT_MARGIN)
    try:
        with io.TextIOWrapper(_open(source, role), encoding="utf-8-sig") as stream:
            while True:
                step = min(step, 2**24 + len(text))
                more = stream.read(step)
                text, ended = text + more, len(more) < step
                _refuse_structured(source, text[:4096])
                if "\0" in more:
                    raise InputError(f"{source} holds NUL bytes, so it isn't UTF-8 text; save it as UTF-8")
                ids = model.tokenizer.encode(text.removesuffix("\n"), add_special_tokens=False).ids
                if ended or len(ids) >= wanted + CUT_MARGIN:
                    break
                step *= 2
    except UnicodeDecodeError as error:
        raise InputError(f"{source} isn't UTF-8 text ({error.reason}); save it as UTF-8") from None
    except OSError as error:
        raise InputError(f"can't read the {role} text {source}: {error.strerror}") from None
    if ids and max(ids) >= model.architecture.vocabulary:
        raise InputError(f"the tokenizer gives id {max(ids)}, past the model's {model.architecture.vocabulary} tokens")
    return [*([] if bos is None else [bos]), *ids][:wanted]


def chunked(tokens: list[int], bos: int | None, context: int) -> np.ndarray:
    chunks = np.array(tokens[: len(tokens) // context * context], np.int32).reshape(-1, context)
    if bos is not None:
        chunks[:, 0] = bos
    return chunks


def evaluation_chunks(model: Model, source: str | None, context: int, count: int, bos: int | None) -> np.ndarray:
    if context > model.architecture.max_context:
        raise InputError(f"context {context} is past the model's limit of {model.architecture.max_context}")
    tokens = _tokens(model, source, "evaluation", context * count, bos)
    if len(tokens) < context * count:
        raise InputError(
            f"the text is too short: {source or 'the bundled text'} has {len(tokens)} tokens, and {count} chunks of "
            f"{context} need {context * count}; lower chunks or context, or give a longer text"
        )
    return chunked(tokens, bos, context)


def overlaps(chunks: np.ndarray, evaluated: np.ndarray) -> np.ndarray:
    """Which chunks share a passage with the evaluated ones."""
    length = min(OVERLAP, chunks.shape[1] - 1, evaluated.shape[1] - 1)

    def runs(chunk: np.ndarray) -> set[bytes]:
        return {run.tobytes() for run in np.lib.stride_tricks.sliding_window_view(chunk[1:], length)}

    scored = set().union(*map(runs, evaluated))
    return np.array([not scored.isdisjoint(runs(chunk)) for chunk in chunks], bool)


def calibration_chunks(
    model: Model, source: str | None, evaluated: np.ndarray, context: int, most: int, bos: int | None
) -> np.ndarray:
    """Up to `most` chunks, none of which shares a passage with the evaluated ones."""
    chunks = chunked(_tokens(model, source, "calibration", context * (most + 2) + evaluated.size, bos), bos, context)
    return apart_from(evaluated, chunks, source)[:most]


def apart_from(evaluated: np.ndarray, chunks: np.ndarray, source: str | None) -> np.ndarray:
    apart, context = chunks[~overlaps(chunks, evaluated)], chunks.shape[1]
    if not len(apart):
        name = source or "the bundled calibration text"
        raise InputError(f"{name} has no chunk of {context} tokens apart from the evaluated text; give a longer one")
    return apart


def scored_positions(context: int) -> slice:
    """The positions whose logits are scored against the next token."""
    return slice(context // 2, context - 1)


def token_hash(chunks: np.ndarray) -> str:
    return hashlib.sha256(chunks.astype("<i4").tobytes()).hexdigest()
