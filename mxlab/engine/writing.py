"""Calibration text that the model writes itself, from the bundled prompts."""

import itertools
import tomllib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mxlab.bundle import bundled
from mxlab.engine.setup import Setup
from mxlab.errors import InputError
from mxlab.models import chat, special_tokens
from mxlab.models.decoding import Decoding, sequence_bytes
from mxlab.models.model import Model

# Each chunk is written in this many pieces, side by side: twice the prompts in half the steps.
PIECES = 2
MOST_SEQUENCES, SHARE_OF_MEMORY = 128, 0.25


def prompts(model: Model, bos: int | None) -> list[list[int]]:
    """Openings of documents and, if the model has a chat template, requests through that."""
    given = tomllib.loads(bundled("data/prompts.toml").read_text("utf-8"))
    start = [] if bos is None else [bos]
    found = [start + model.tokenizer.encode(text, add_special_tokens=False).ids for text in given["openings"]]
    if "default" in chat.templates(model):
        template = chat.Chat(model)
        try:
            found += [template.prompt([{"role": "user", "content": text}]) for text in given["requests"]]
        except InputError as error:
            raise InputError(f"{error}; give a text as calibration") from None
    return [prompt for prompt in found if prompt]


@jax.jit
def _sampled(logits: Array, known: Array, draws: Array) -> Array:
    """From the model's own distribution over the tokens that its tokenizer knows, by one uniform draw each."""
    rising = jnp.cumsum(jax.nn.softmax(jnp.where(known, logits, -jnp.inf)), -1)
    return (rising[:, :-1] < draws[:, None] * rising[:, -1:]).sum(-1, dtype=jnp.int32)


def _sequences(
    setup: Setup, supplies: list[Iterator[list[int]]], draws: np.ndarray, advance: Callable[[], Any]
) -> np.ndarray:
    """Each sequence takes a prompt from its supply at the start, and whenever the model ends a text."""
    model, tokens = setup.model, np.zeros(draws.shape, np.int32)
    known = jnp.asarray(np.arange(model.architecture.vocabulary) < model.tokenizer.get_vocab_size())
    decoding, ends = Decoding(model, draws.shape[1], setup.dtype), special_tokens.named_ids(model, "eos")
    waiting, sampled = [list(next(supply)) for supply in supplies], np.zeros(len(supplies), np.int32)
    for position in range(draws.shape[1]):
        if position:
            sampled = np.asarray(_sampled(decoding(tokens[:, position - 1]), known, draws[:, position]))
        for row, supply in enumerate(supplies):
            has_ended = not waiting[row] and sampled[row] in ends
            tokens[row, position] = waiting[row].pop(0) if waiting[row] else sampled[row]
            waiting[row] += next(supply) if has_ended else []
        advance()
    return tokens


def written(setup: Setup, context: int, count: int, bos: int | None, seed: int) -> np.ndarray:
    """`count` chunks of `context` tokens."""
    random, openings = np.random.default_rng(seed), prompts(setup.model, bos)
    key = setup.key("written", openings, context, count, seed)
    if (piece := setup.store.get(key)) is None:
        rows, length = PIECES * count, -(-context // PIECES)
        order, draws = random.permutation(len(openings)), random.random((rows, length), np.float32)
        supplies = [(openings[order[i % len(order)]] for i in itertools.count(row, rows + 1)) for row in range(rows)]
        room = SHARE_OF_MEMORY * setup.room.free / sequence_bytes(setup.model.architecture, length)
        batches = np.array_split(np.arange(rows), -(-rows // int(np.clip(room, 1, MOST_SEQUENCES))))
        with setup.working("writing calibration text", len(batches) * length) as bar:
            parts = [_sequences(setup, [supplies[row] for row in own], draws[own], bar.update) for own in batches]
        piece = {"tokens": np.concatenate(parts).reshape(count, -1)[:, :context]}
        setup.store.put(key, piece)
    return piece["tokens"]
