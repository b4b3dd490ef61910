"""The block codec: float32 tensors to codes and back, for any format. Blocks run along the last axis."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from mxlab.formats import exact
from mxlab.formats.format import Blocks, Fields, Format
from mxlab.formats.geometry import Geometry

# On a CPU, an encoder that rereads its values takes them in pieces that stay in cache.
PIECE_VALUES = 2**20


class Guide(NamedTuple):
    """Optional inputs of an encoder.

    `tensor_peak` stands in for the tensor's own max |x|, `importance` broadcasts against the tensor and
    weights a search, and `key` seeds stochastic rounding.
    """

    tensor_peak: Array | None = None
    importance: Array | None = None
    key: Array | None = None


class Encoded(NamedTuple):
    """Unsigned codes [blocks, codes in a block], fields [blocks, count] and a float32 scalar or None."""

    codes: Array
    fields: Fields
    tensor_scale: Array | None


def unsigned(bits: int) -> Any:
    return jnp.uint8 if bits <= 8 else jnp.uint16 if bits <= 16 else jnp.uint32


def _tensor_peak(values: Array, block_peaks: Array) -> Array:
    top = exact.peak(block_peaks[:, 0])[0]
    return lax.cond(jnp.isfinite(top), lambda: top, lambda: exact.finite_peak(values))


def to_blocks(fmt: Format, x: Array, guide: Guide) -> Blocks:
    geometry = Geometry(fmt, x.shape)
    values = geometry.to_blocks(x)
    peak = exact.peak(values)
    tensor_scale = weights = noise = None
    if fmt.tensor_scale:
        tensor_peak = _tensor_peak(values, peak) if guide.tensor_peak is None else guide.tensor_peak
        tensor_scale = fmt.scheme.tensor_scale(fmt, tensor_peak)
    if guide.importance is not None:
        importance = jnp.where(jnp.isfinite(guide.importance) & (guide.importance > 0), guide.importance, 0)
        weights = geometry.to_blocks(jnp.broadcast_to(fmt.scheme.weigh(x, importance), x.shape))
    padding = geometry.padding()
    if padding and weights is None and fmt.minimises_error:
        weights = padding.real.astype(jnp.float32)
    if fmt.stochastic:
        noise = jax.random.uniform(jax.random.key(0) if guide.key is None else guide.key, values.shape, jnp.float32)
    return Blocks(values, peak, tensor_scale, weights, noise, padding)


def _in_pieces(fmt: Format, function: Callable[[Blocks], Any], blocks: Blocks) -> Any:
    count, size = blocks.values.shape
    piece = max(PIECE_VALUES // size, 1)
    if not fmt.rereads or count <= 2 * piece or jax.default_backend() != "cpu":
        return function(blocks)

    def fill(index: Array, results: Any) -> Any:
        # The last piece overlaps the one before it, which saves compiling a remainder.
        start = jnp.minimum(index * piece, count - piece)
        part = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, start, piece) if x.ndim else x, blocks)
        return jax.tree.map(
            lambda whole, x: lax.dynamic_update_slice_in_dim(whole, x, start, 0), results, function(part)
        )

    empty = jax.tree.map(lambda shape: jnp.zeros(shape.shape, shape.dtype), jax.eval_shape(function, blocks))
    return lax.fori_loop(0, -(-count // piece), fill, empty)


def fit(fmt: Format, blocks: Blocks) -> tuple[Array, Fields]:
    """Levels and fields, with non-finite blocks marked."""

    def fit_piece(piece: Blocks) -> tuple[Array, Fields]:
        levels, fields = fmt.scheme.encode(fmt, piece)
        return levels, fmt.spoil(piece, fields)

    return _in_pieces(fmt, fit_piece, blocks)


def _at_best_speed(fmt: Format, blocks: Blocks, function: Callable[[Format], Array]) -> Array:
    """function(fmt). A large tensor that stays far from float32's limits may take a quicker way to the same bits."""
    quick = fmt.scheme.without_extremes(fmt)
    if quick is None or blocks.values.size < PIECE_VALUES // 4 or jax.default_backend() != "cpu":
        return function(fmt)
    ordinary = (exact.to_bits(blocks.peak) == 0) | ((blocks.peak > 2.0**-32) & (blocks.peak < 2.0**32))
    return lax.cond(ordinary.all(), lambda: function(quick), lambda: function(fmt))


@functools.partial(jax.jit, static_argnums=0)
def round_trip(fmt: Format, x: Array, guide: Guide) -> Array:
    """decode(encode(x)), without forming the codes."""
    if x.size == 0:
        return x

    def restored(own: Format, piece: Blocks) -> Array:
        return own.scheme.restore(own, *fit(own, piece), piece.tensor_scale)

    def in_blocks(x: Array, guide: Guide) -> Array:
        blocks = to_blocks(fmt, x, guide)
        return _at_best_speed(fmt, blocks, lambda own: _in_pieces(own, functools.partial(restored, own), blocks))

    return Geometry(fmt, x.shape).from_blocks(exact.fenced(in_blocks, x, guide))


def clipped(fmt: Format, blocks: Blocks, fields: Fields, decoded: Array) -> Array:
    """Which values lay beyond all that their block can hold."""
    if not fmt.element.has_ends:
        return jnp.zeros(decoded.shape, bool)
    outwards = blocks._replace(values=jnp.copysign(2.0**100 + blocks.peak, blocks.values - decoded), noise=None)
    return (fmt.scheme.requantize(fmt, outwards, fields) == decoded) & (decoded != blocks.values)


def losses(fmt: Format, shape: tuple[int, ...], blocks: Blocks, fields: Fields, decoded: Array) -> Array:
    """How many values of each block were clipped, and how many became zero, as [2, *the grid of blocks]."""
    geometry, flushed = Geometry(fmt, shape), (decoded == 0) & (blocks.values != 0)
    marks = (clipped(fmt, blocks, fields, decoded) & ~flushed & geometry.to_blocks(jnp.ones(shape, bool)), flushed)
    return jnp.stack([mark.sum(-1, dtype=jnp.int32).reshape(geometry.block_counts) for mark in marks])


@functools.partial(jax.jit, static_argnums=0)
def inspect(fmt: Format, x: Array, guide: Guide) -> tuple[Array, Array]:
    """The round trip, and its losses."""

    def in_blocks(x: Array, guide: Guide) -> tuple[Array, Array]:
        blocks = to_blocks(fmt, x, guide)
        levels, fields = fit(fmt, blocks)
        decoded = fmt.scheme.restore(fmt, levels, fields, blocks.tensor_scale)
        return decoded, losses(fmt, x.shape, blocks, fields, decoded)

    decoded, counts = exact.fenced(in_blocks, x, guide)
    return Geometry(fmt, x.shape).from_blocks(decoded), counts


def to_encoded(fmt: Format, levels: Array, fields: Fields, tensor_scale: Array | None) -> Encoded:
    codes = fmt.scheme.to_codes(fmt, levels, fields)
    if fields:
        codes = jnp.where((fields["scales"][:, :1] == fmt.scale_type.nan_code), 0, codes)
    narrow = {name: fields[name].astype(unsigned(shape.bits)) for name, shape in fmt.fields.items()}
    return Encoded(codes.astype(unsigned(fmt.element.bits)), narrow, tensor_scale)


@functools.partial(jax.jit, static_argnums=0)
def encode(fmt: Format, x: Array, guide: Guide) -> Encoded:
    if x.size == 0:
        fields = {name: jnp.zeros((0, shape.length), jnp.int32) for name, shape in fmt.fields.items()}
        levels = jnp.zeros((0, Geometry(fmt, x.shape).block_size))
        return to_encoded(fmt, levels, fields, jnp.float32(1) if fmt.tensor_scale else None)

    def in_blocks(x: Array, guide: Guide) -> Encoded:
        blocks = to_blocks(fmt, x, guide)
        return to_encoded(fmt, *fit(fmt, blocks), blocks.tensor_scale)

    return exact.fenced(in_blocks, x, guide)


@functools.partial(jax.jit, static_argnums=(0, 2))
def decode(fmt: Format, encoded: Encoded, shape: tuple[int, ...]) -> Array:
    if encoded.codes.size == 0:
        return jnp.zeros(shape, jnp.float32)

    def in_blocks(encoded: Encoded) -> Array:
        fields = {name: codes.astype(jnp.int32) for name, codes in encoded.fields.items()}
        levels = fmt.scheme.to_levels(fmt, encoded.codes.astype(jnp.int32), fields)
        return fmt.scheme.restore(fmt, levels, fields, encoded.tensor_scale)

    return Geometry(fmt, shape).from_blocks(exact.fenced(in_blocks, encoded))
