"""The C structs of ggml and ROCmFPX, as lists of bit fields."""

from collections.abc import Iterable

from mxlab.formats.format import Item, Struct


def stream(name: str, columns: Iterable[int], width: int, shift: int = 0) -> tuple[Item, ...]:
    return tuple(Item(name, column, shift, width) for column in columns)


def interleaved(start: int, size: int, width: int, shift: int = 0, name: str = "codes") -> tuple[Item, ...]:
    """Codes start … start+size cut into equal runs, with one code of each run in every byte."""
    run = size * width // 8
    return stream(name, (start + byte + part for byte in range(run) for part in range(0, size, run)), width, shift)


def _k_scales() -> tuple[Item, ...]:
    """Eight 6-bit scales and minima in 12 bytes: the last four of each are split up."""
    names = ("sub_scales", "sub_offsets")
    head = [item for name in names for j in range(4) for item in (Item(name, j, 0, 6), Item(name, j + 4, 4, 2))]
    return (*head, *(Item(name, j, 0, 4) for j in range(4, 8) for name in names))


def _runs(size: int, width: int, shift: int = 0) -> tuple[Item, ...]:
    return tuple(item for start in range(0, 256, size) for item in interleaved(start, size, width, shift))


_HALVES = interleaved(0, 32, 4)
_FIFTH_BITS = stream("codes", range(32), 1, shift=4)
_SCALE = stream("scales", [0], 16)
_OFFSET = stream("offsets", [0], 16)

Q4_0 = Struct("Q4_0", _SCALE + _HALVES)
IQ4_NL = Struct("IQ4_NL", _SCALE + _HALVES)
Q4_1 = Struct("Q4_1", _SCALE + _OFFSET + _HALVES)
Q5_0 = Struct("Q5_0", _SCALE + _FIFTH_BITS + _HALVES)
Q5_1 = Struct("Q5_1", _SCALE + _OFFSET + _FIFTH_BITS + _HALVES)
Q8_0 = Struct("Q8_0", _SCALE + stream("codes", range(32), 8))
MXFP4 = Struct("MXFP4", stream("scales", [0], 8) + _HALVES)
NVFP4 = Struct("NVFP4", stream("scales", range(4), 8) + _runs(16, 4)[:64], blocks=4)
_Q2_SCALES = tuple(Item(name, j, 0, 4) for j in range(16) for name in ("sub_scales", "sub_offsets"))
_Q3_SCALES = interleaved(0, 16, 4, name="sub_scales") + interleaved(0, 16, 2, shift=4, name="sub_scales")
_XS_SCALES = stream("sub_scales", range(8), 2, shift=4) + stream("sub_scales", range(8), 4)
Q2_K = Struct("Q2_K", _Q2_SCALES + _runs(128, 2) + _SCALE + _OFFSET)
Q3_K = Struct("Q3_K", _runs(256, 1, shift=2) + _runs(128, 2) + _Q3_SCALES + _SCALE)
IQ4_XS = Struct("IQ4_XS", _SCALE + _XS_SCALES + _runs(32, 4))
Q4_K = Struct("Q4_K", _SCALE + _OFFSET + _k_scales() + _runs(64, 4))
Q5_K = Struct("Q5_K", _SCALE + _OFFSET + _k_scales() + _runs(256, 1, shift=4) + _runs(64, 4))
Q6_K = Struct("Q6_K", _runs(128, 4) + _runs(128, 2, shift=4) + stream("sub_scales", range(16), 8) + _SCALE)


def rocm(name: str, code_bits: int, scales: int) -> Struct:
    codes = _HALVES if code_bits == 4 else stream("codes", range(32), code_bits)
    return Struct(name, codes + stream("scales", range(scales), 8), blocks=scales)
