"""The one-pass simulation against a decoder that keeps a really packed cache, a token at a time."""

import jax
import numpy as np
import pytest
import scipy.special

from mxlab.engine.quantized import QuantizedBlock
from mxlab.formats import codec
from mxlab.formats.geometry import Geometry
from mxlab.formats.layouts import Layout
from mxlab.models import decoder
from mxlab.plans.sizes import Sizes
from tests.helpers import assert_close, experiment_of

LENGTH = 27


class PackedCache:
    """The sink and a tail as floats, and all else as bytes."""

    def __init__(self, quantizer):
        self.recipe, self.basis, self.guide = quantizer.recipe, quantizer.basis, quantizer.guide
        self.sink, self.packed, self.tail = [], [], []

    def append(self, token):
        recipe, layout = self.recipe, self.recipe.layout
        (self.sink if len(self.sink) < layout.sink else self.tail).append(token)
        if len(self.tail) == layout.recent + recipe.token_group:
            group, self.tail = np.stack(self.tail[: recipe.token_group]), self.tail[recipe.token_group :]
            values = self.basis.enter(group)
            if layout.along_tokens:
                values = np.moveaxis(values, 0, -1)
            self.layout = Layout(Geometry(recipe.format, values.shape))
            self.packed.append(self.layout.pack(codec.encode(recipe.format, values, self.guide)))

    def read(self):
        tokens = []
        for data in self.packed:
            values = codec.decode(
                self.recipe.format, self.layout.unpack(np.frombuffer(data, np.uint8)), self.layout.geometry.shape
            )
            tokens += list(
                np.asarray(self.basis.leave(np.moveaxis(values, -1, 0) if self.recipe.layout.along_tokens else values))
            )
        return np.stack([*self.sink, *tokens, *self.tail])

    @property
    def bits(self):
        packed = sum(8 * len(data) - 32 * self.recipe.format.tensor_scale for data in self.packed)
        return packed + 16 * sum(token.size for token in self.sink + self.tail)


class Watched(QuantizedBlock):
    def tap(self, site, name, x, tokens=None):
        if (site, name) in (("k", decoder.BEFORE_ROPE), ("v", "")):
            setattr(self, site, np.asarray(x[0]))
        return super().tap(site, name, x, tokens)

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
    experiment = experiment_of(tiny, context=LENGTH, chunks=1)
    configuration, state, bits = (
        experiment.uniform({"k": recipe, "v": recipe}),
        decoder.embed(experiment.model, experiment.chunks),
        0,
    )
    for index in range(2):
        block = Watched(experiment.quantizers, configuration, index, 0)
        state = block(state)
        keys, values = (
            PackedCache(experiment.quantizers.fitter.quantizer(placed)) for placed in configuration.by_layer[index]
        )
        before_rope = keys.recipe.layout.before_rope
        written = block.k if before_rope else np.asarray(block.rope(block.k))
        for position in range(LENGTH):
            keys.append(written[position])
            values.append(block.v[position])
            k = keys.read()
            if before_rope:
                k = np.asarray(block.rope(np.pad(k, [(0, LENGTH - len(k)), (0, 0), (0, 0)])))[: len(k)]
            weights = scipy.special.softmax(np.einsum("hd,shd->hs", block.q[position], k.repeat(2, 1)) / 8, -1)
            assert_close(block.output[0, position], np.einsum("hs,shd->hd", weights, values.read().repeat(2, 1)), 2e-5)
        for cache in (keys, values):
            # An inverse is derived when the tables are loaded.
            held = [x for own in cache.basis.tables if own for name, x in own.items() if name != "inverse"]
            held += jax.tree.leaves(cache.guide.importance)
            bits += cache.bits + 16 * sum(x.size for x in held) + 32 * (cache.guide.tensor_peak is not None)
    assert Sizes(experiment.model, LENGTH).of(configuration)["cache_bytes"] == bits / 8
