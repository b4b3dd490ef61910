"""Between a GGUF file's vocabulary and the tokenizers library."""

import json
import re
from collections.abc import Mapping
from typing import Any

import tokenizers
from gguf import TokenType
from tokenizers import normalizers, pre_tokenizers, processors

from mxlab.errors import InputError

SPACE = "▁"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _words(letters: str, digits: str) -> str:
    return rf"{_CONTRACTION}|{_LEAD}[{letters}]+|\p{{N}}{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def _cased_words(ending: str, digits: str) -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


# How each of llama.cpp's pre-tokenizers splits text.
SPLITS = {
    "gpt-2": [_GPT2],
    "smollm": [r"\p{N}", _GPT2],
    "llama-bpe": [_words(r"\p{L}", "{1,3}")],
    "qwen2": [_words(r"\p{L}", "")],
    "qwen35": [_words(r"\p{L}\p{M}", "")],
    "tekken": [_cased_words("", "")],
    "gpt-4o": [_cased_words(f"{_CONTRACTION}?", "{1,3}")],
}
_ALIASES = {"llama3": "llama-bpe", "llama-v3": "llama-bpe", "deepseek-r1-qwen": "qwen2"}
# These take a word whole if it is a token, and add BOS unless the file says otherwise.
_WHOLE_WORDS = ("llama-bpe", "tekken")
_DEFAULT_BOS = {"llama": 1, "gpt2": 11, "gemma4": 2}
_PROBE = "It's CamelCase, I'LL pay  $12345.6/\n\n\tनमस्ते (x)\n 7 "


def _splitter(name: str) -> pre_tokenizers.PreTokenizer:
    splits = [pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated") for pattern in SPLITS[name]]
    return pre_tokenizers.Sequence([*splits, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])


def _merges_by_score(ids: Mapping[str, int], scores: list[float]) -> list[tuple[str, str]]:
    """SentencePiece joins the neighbours that make the best-scoring token."""
    ranked = sorted(ids, key=lambda token: -scores[ids[token]])
    return [
        (token[:i], token[i:])
        for token in ranked
        for i in range(1, len(token))
        if token[:i] in ids and token[i:] in ids
    ]


def from_metadata(metadata: Mapping[str, Any]) -> tokenizers.Tokenizer:
    own = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    kind, pre, tokens = own.get("model"), _ALIASES.get(own.get("pre", ""), own.get("pre")), own.get("tokens")
    if not tokens or kind not in ("gpt2", "llama", "gemma4") or (kind == "gpt2" and pre not in SPLITS):
        raise InputError(f"the GGUF tokenizer {kind!r} with pre-tokenizer {pre!r} is not implemented")
    if kind != "llama" and own.get("metaspace.prepend_scheme", "never") != "never":
        raise InputError("the GGUF setting tokenizer.ggml.metaspace.prepend_scheme is not implemented")
    ids = {token: index for index, token in enumerate(tokens)}
    if kind == "llama":
        merges = _merges_by_score(ids, own.get("scores") or [0.0] * len(tokens))
    else:
        pairs = ((merge[: merge.find(" ", 1)], merge[merge.find(" ", 1) + 1 :]) for merge in own.get("merges", ()))
        merges = [pair for pair in pairs if all(part in ids for part in (*pair, "".join(pair)))]
    whole = kind == "gpt2" and pre in _WHOLE_WORDS
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE(ids, merges, byte_fallback=kind != "gpt2", ignore_merges=whole)
    )
    if kind == "gpt2":
        tokenizer.pre_tokenizer = _splitter(str(pre))
    else:
        prefix = [normalizers.Prepend(SPACE)] if own.get("add_space_prefix", kind == "llama") else []
        tokenizer.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", SPACE)])
    marked = zip(tokens, own.get("token_type", ()), strict=False)
    tokenizer.add_tokens(
        [tokenizers.AddedToken(token, normalized=False) for token, mark in marked if mark == TokenType.USER_DEFINED]
    )
    if own.get("add_bos_token", whole or kind != "gpt2"):
        bos = own.get("bos_token_id", _DEFAULT_BOS[kind])
        tokenizer.post_processor = processors.TemplateProcessing("BOS $A", special_tokens=[("BOS", bos)])
    return tokenizer


def _token_type(token: str | None, added: Mapping[str, Any], unknown: str | None, has_bytes: bool) -> TokenType:
    if token is None or token == unknown:
        return TokenType.UNUSED if token is None else TokenType.UNKNOWN
    if token in added:
        return TokenType.CONTROL if added[token]["special"] else TokenType.USER_DEFINED
    return TokenType.BYTE if has_bytes and re.fullmatch(r"<0x[0-9A-F]{2}>", token) else TokenType.NORMAL


def stored_bytes(tokenizer: tokenizers.Tokenizer, size: int) -> int:
    """What a vocabulary of `size` takes in a header: its tokens, their types, and their scores or merges."""
    model = json.loads(tokenizer.to_str())["model"]
    texts = [tokenizer.id_to_token(index) or f"[PAD{index}]" for index in range(size)]
    texts += [] if model.get("byte_fallback") else map(" ".join, model.get("merges", []))
    return len("".join(texts).encode()) + 8 * len(texts) + (8 if model.get("byte_fallback") else 4) * size


def to_metadata(tokenizer: tokenizers.Tokenizer, size: int, sample: str) -> dict[str, Any]:
    """The `tokenizer.ggml` keys for a vocabulary of `size`. They must give the tokenizer's own tokens for `sample`."""
    content = json.loads(tokenizer.to_str())
    model, added = content["model"], {token["content"]: token for token in content["added_tokens"]}
    tokens, merges = [tokenizer.id_to_token(index) for index in range(size)], model.get("merges", [])
    has_bytes, first = bool(model.get("byte_fallback")), tokenizer.encode("a")
    own: dict[str, Any] = {
        "tokens": [f"[PAD{index}]" if token is None else token for index, token in enumerate(tokens)],
        "token_type": [
            int(_token_type(t, added, model.get("unk_token") if has_bytes else None, has_bytes)) for t in tokens
        ],
        "add_bos_token": first.sequence_ids[:1] == [None],
    }
    own |= {"bos_token_id": first.ids[0]} if own["add_bos_token"] else {}
    if has_bytes:
        ranks = {"".join(pair): -float(rank) for rank, pair in reversed(list(enumerate(merges)))}
        scores = [ranks.get(token or "", -1e9) for token in tokens]
        own |= {"model": "llama", "scores": scores, "add_space_prefix": SPACE in "".join(first.tokens)}
    elif tokenizer.pre_tokenizer:
        pieces = [piece for piece, _ in tokenizer.pre_tokenizer.pre_tokenize_str(_PROBE)]
        names = [name for name in SPLITS if [piece for piece, _ in _splitter(name).pre_tokenize_str(_PROBE)] == pieces]
        own |= {"model": "gpt2", "pre": names[0], "merges": [" ".join(pair) for pair in merges]} if names else {}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in own.items()}
    if "model" not in own or from_metadata(metadata).encode(sample).ids != tokenizer.encode(sample).ids:
        raise InputError("this model's tokenizer has no GGUF form that mxlab knows")
    return metadata
