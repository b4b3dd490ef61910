"""The one-pass simulation against a decoder that keeps a really packed cache, a token at a time."""

import numpy as np
import pytest
import scipy.special

from mxlab.engine.quantized import QuantizedBlock
from mxlab.formats import codec
from mxlab.formats.geometry import Geometry
from mxlab.formats.layouts import Layout
from mxlab.models import decoder
from mxlab.plans.sizes import Sizes
from tests.helpers import assert_close, bench_of

LENGTH = 27


class PackedCache:
    """The sink and a tail as floats, and all else as bytes."""

    def __init__(self, recipe, change):
        self.recipe, self.change, self.sink, self.packed, self.tail = recipe, change, [], [], []

    def append(self, token):
        recipe, tables = self.recipe, self.change.tables
        (self.sink if len(self.sink) < recipe.sink else self.tail).append(token)
        if len(self.tail) == recipe.recent + recipe.token_group:
            group, self.tail = np.stack(self.tail[: recipe.token_group]), self.tail[recipe.token_group :]
            values, importance = self.change.enter(group), tables.importance
            if recipe.along_tokens:
                values, importance = np.moveaxis(values, 0, -1), None if importance is None else importance[..., None]
            self.layout = Layout(Geometry(recipe.format, values.shape))
            self.packed.append(
                self.layout.pack(codec.encode(recipe.format, values, codec.Guide(tables.tensor_peak, importance)))
            )

    def read(self):
        tokens = []
        for data in self.packed:
            values = codec.decode(
                self.recipe.format, self.layout.unpack(np.frombuffer(data, np.uint8)), self.layout.geometry.shape
            )
            tokens += list(
                np.asarray(self.change.leave(np.moveaxis(values, -1, 0) if self.recipe.along_tokens else values))
            )
        return np.stack([*self.sink, *tokens, *self.tail])

    @property
    def bits(self):
        packed = sum(8 * len(data) - 32 * self.recipe.format.tensor_scale for data in self.packed)
        return packed + 16 * sum(token.size for token in self.sink + self.tail)


class Watched(QuantizedBlock):
    def store(self, k, v):
        self.k, self.v = np.asarray(k[0]), np.asarray(v[0])
        return super().store(k, v)

    def attend(self, q, cache):
        self.q, self.output = np.asarray(q[0]), super().attend(q, cache)
        return self.output


@pytest.mark.parametrize(
    "recipe",
    [
        "nvfp4",
        "q4_0:rotate=32:signs:order=interleaved",
        "q4_0:center:sink=2",
        "mxfp4:smooth:rope=before",
        "q4_0:balance:rotate=head:imatrix",
        "turboquant3:center:balance=matrix:rope=before:sink=1:recent=4",
        "q4_0:recent=7",
        "kivi2:axis=tokens:block=8",
        "mxfp4:axis=tokens:block=4:recent=5:sink=3:center:rope=before",
    ],
)
def test_each_layer_on_identical_inputs(tiny, recipe):
    bench = bench_of(tiny, context=LENGTH, chunks=1)
    configuration, state, bits = bench.uniform({"k": recipe, "v": recipe}), decoder.embed(bench.model, bench.chunks), 0
    for index in range(2):
        block = Watched(bench.quantizers, configuration, index, 0)
        state = block(state)
        keys, values = (PackedCache(step.recipe, bench.quantizers.change(step)) for step in block.steps.values())
        before_rope = keys.recipe.shaping.before_rope
        written = block.k if before_rope else np.asarray(block.rope(block.k))
        for position in range(LENGTH):
            keys.append(written[position])
            values.append(block.v[position])
            k = keys.read()
            if before_rope:
                k = np.asarray(block.rope(np.pad(k, [(0, LENGTH - len(k)), (0, 0), (0, 0)])))[: len(k)]
            weights = scipy.special.softmax(np.einsum("hd,shd->hs", block.q[position], k.repeat(2, 1)) / 8, -1)
            assert_close(block.output[0, position], np.einsum("hs,shd->hd", weights, values.read().repeat(2, 1)), 2e-5)
        tables = [cache.change.tables for cache in (keys, values)]
        held = [x for own in tables for x in (own.mean, own.gain, own.matrix, own.importance) if x is not None]
        bits += keys.bits + values.bits + 16 * sum(x.size for x in held)
        bits += 32 * sum(own.tensor_peak is not None for own in tables)
    assert Sizes(bench.model, LENGTH).of(configuration)["cache_bytes"] == bits / 8
