"""Steps that need no tables, and that a partner takes as they are."""

from dataclasses import dataclass
from typing import ClassVar, Self

from jax import Array

from mxlab.errors import InputError
from mxlab.formats.format import Format
from mxlab.recipes import hadamard, values
from mxlab.recipes.step import ORDER, ROTATION, SIGNS, Place, Step, Tables
from mxlab.sites import ARRAY, HEAD_SITES, SITES


class _Orthogonal(Step):
    sites: ClassVar[tuple[str, ...]] = (*SITES, ARRAY)

    def mirror(self) -> Self:
        return self


@dataclass(frozen=True)
class Rotate(_Orthogonal):
    """y = x H / √n on each run of n channels, for a Hadamard matrix H; on the whole row if `size` is None.

    As in spcl/QuaRot.

    >>> mxlab.fake_quantize([4.0, 0, 0, 0], "mxfp4:rotate=4").tolist()
    [4.0, 0.0, 0.0, 0.0]
    """

    size: int | None
    name, rank, asks_of_engine = "rotate", ROTATION, "apply a Hadamard rotation"

    @classmethod
    def parse(cls, value: str | None, site: str, fmt: Format) -> Self | None:
        if value in ("head", "row"):
            return cls(None)
        size = 0 if value == "none" else values.count(cls.name, value)
        return cls(size) if size else None

    @property
    def spelling(self) -> str:
        return f"rotate={self.size or 'row'}"

    def span(self, width: int) -> int:
        return self.size or max(width, 1)

    def at(self, place: Place, fmt: Format) -> Self:
        hadamard.check_size(self.span(place.shape[1]), place.shape[1])
        return self

    def enter(self, x: Array, tables: Tables, seed: int) -> Array:
        return hadamard.rotate(x, self.span(x.shape[-1]))

    def leave(self, y: Array, tables: Tables, seed: int) -> Array:
        return hadamard.rotate(y, self.span(y.shape[-1]), inverse=True)

    def importance(self, by_channel: Array, tables: Tables) -> Array:
        # Every rotated channel is an equal mix of its run's.
        size = self.span(len(by_channel))
        return by_channel.reshape(-1, size).mean(-1).repeat(size)


class Signs(_Orthogonal):
    """y = x ⊙ s for seeded random signs s, which makes the rotation after it a random one. As in spcl/QuaRot.

    >>> mxlab.quantize([1.0, 2], "q8_0:rotate=2:signs", seed=1).seed
    1
    """

    name, rank, asks_of_engine = "signs", SIGNS, "flip channels by seeded signs"

    def enter(self, x: Array, tables: Tables, seed: int) -> Array:
        return x * hadamard.random_signs(seed, x.shape[-1])

    def leave(self, y: Array, tables: Tables, seed: int) -> Array:
        return self.enter(y, tables, seed)

    def importance(self, by_channel: Array, tables: Tables) -> Array:
        return by_channel


class RotateOutputs(Step):
    """Ŵ = Hᵀ Q(H W), for a Hadamard matrix H with seeded signs, so that all rows matter alike. As in QuIP#.

    >>> mxlab.sweep(model, weights="q4_0:rotate_outputs", **small)["weight_bits"].values
    array([16. ,  4.5])
    """

    name, rank, sites = "rotate_outputs", ORDER, ("weights",)
    asks_of_engine = "undo a Hadamard rotation of each linear layer's output"

    def enter(self, x: Array, tables: Tables, seed: int) -> Array:
        if self.mirrored:
            return x
        return hadamard.rotate(x.T * hadamard.random_signs(seed, len(x)), hadamard.widest(len(x))).T

    def leave(self, y: Array, tables: Tables, seed: int) -> Array:
        if self.mirrored:
            return y
        return (hadamard.rotate(y.T, hadamard.widest(len(y)), inverse=True) * hadamard.random_signs(seed, len(y))).T

    def output_products(self, products: Array, seed: int) -> Array:
        return self.enter(self.enter(products, None, seed).T, None, seed)


def _transposed(x: Array, rows: int) -> Array:
    return x.reshape(*x.shape[:-1], rows, x.shape[-1] // rows).swapaxes(-1, -2).reshape(x.shape)


class Interleave(_Orthogonal):
    """Puts RoPE's pairs i and i + n/2 side by side, as llama.cpp's converter does for Llama. It leaves V alone.

    >>> mxlab.quantize([1.0, 2, 3, 4], "mxfp4:block=4:order=interleaved").codes.tolist()
    [2, 5, 4, 6]
    """

    name, rank, sites, asks_of_engine = "order", ORDER, (*HEAD_SITES, ARRAY), "interleave K's channels"

    @classmethod
    def parse(cls, value: str | None, site: str, fmt: Format) -> Self | None:
        order = values.choice(cls.name, value, "interleaved", "halves")
        return cls() if order == "interleaved" and site != "v" else None

    def at(self, place: Place, fmt: Format) -> Self:
        if place.shape[1] % 2:
            raise InputError(f"order=interleaved needs an even width, not {place.shape[1]}")
        return self

    def enter(self, x: Array, tables: Tables, seed: int) -> Array:
        return _transposed(x, 2)

    def leave(self, y: Array, tables: Tables, seed: int) -> Array:
        return _transposed(y, max(y.shape[-1] // 2, 1))

    def importance(self, by_channel: Array, tables: Tables) -> Array:
        return _transposed(by_channel, 2)
