"""The named formats. An entry is data: a new one here reaches every test, table and sweep."""

from dataclasses import dataclass, field, replace
from typing import Any

from mxlab.formats import structs
from mxlab.formats.arithmetic import CompressedTensors, GgmlNvfp4, Rocm, Torchao
from mxlab.formats.format import Format, Struct
from mxlab.formats.grids import (
    BF16,
    E2M1,
    E2M3,
    E3M2,
    E4M3,
    E5M2,
    E8M0,
    F16,
    F32,
    UE4M3,
    UE5M3,
    Codebook,
    Grid,
    Integers,
    Minifloat,
    symmetric_integers,
)
from mxlab.formats.schemes import ggml_weights
from mxlab.formats.schemes.ggml import Affine, Nonlinear, Symmetric
from mxlab.formats.schemes.nested import HiFloat, KQuant, MacroBlock, Microexponents
from mxlab.formats.schemes.outliers import PreciseMaximum, ScalePerSign
from mxlab.formats.schemes.scaled import Cast, Scaled
from mxlab.formats.trellis import Trellis


@dataclass(frozen=True, eq=False)
class Entry:
    """`variants` are other tools' encoders, `weight_variant` is the default on weights, `steps` are recipe options."""

    format: Format
    source: str
    checked: str
    variants: dict[str, Format] = field(default_factory=dict)
    weight_variant: str | None = None
    steps: str = ""
    definition: dict[str, Any] = field(default_factory=dict)


def _mx(element: Grid, rule: str = "floor") -> Format:
    return Format(element, 32, E8M0, rule, Scaled())


def _two_level(element: Grid, *grids: Grid, scale_type: Grid = UE4M3) -> Format:
    return Format(element, 16, scale_type, "absmax", Scaled(grids=grids), tensor_scale=True)


def _int_or_float(element: Minifloat) -> Format:
    top = 2 ** (element.bits - 1) - 1
    return _two_level(element, element, Integers(-top, top, element.largest / top))


def _razer(*extras: float) -> list[Grid]:
    magnitudes = (0.5, 1, 1.5, 2, 3, 4, 6)
    return [Codebook((0, *magnitudes, extra, *(-level for level in magnitudes))) for extra in extras]


def _in_ggml(fmt: Format, struct: Struct) -> Format:
    return replace(fmt, ggml=struct, layout="ggml")


def _offset(low: int, high: int) -> Integers:
    return Integers(low, high, coding="offset")


def _legacy(low: int, high: int, struct: Struct) -> Entry:
    rule, scheme = ("absmax", Symmetric()) if low else ("minmax", Affine())
    fmt = _in_ggml(Format(_offset(low, high), 32, F16, rule, scheme, "up"), struct)
    weighed = replace(fmt, scheme=ggml_weights.Symmetric() if low else ggml_weights.Affine())
    return Entry(fmt, _GGML, _GGML_C, {"ggml": weighed})


def _k_quant(element: Grid, part: int, multiples: Integers, struct: Struct) -> Entry:
    fmt = _in_ggml(Format(element, 256, F16, "mse", KQuant(part, multiples)), struct)
    return Entry(fmt, _GGML, _K_CHECK, {"ggml": replace(fmt, scheme=ggml_weights.WeighedKQuant(part, multiples))})


def _mirrored(*magnitudes: float) -> Codebook:
    return Codebook((*magnitudes, *(-level for level in magnitudes)))


def _rocm(name: str, element: Grid, block: int, ties: str, rule: str = "mse") -> Format:
    scheme = Scaled(Rocm(), aim=max(element.bounds), row_weights=True)
    half_ue4m3 = replace(E4M3, bias=8)
    return _in_ggml(
        Format(element, block, half_ue4m3, rule, scheme, ties), structs.rocm(name, element.bits, 32 // block)
    )


def _shared_microexponents(magnitude_bits: int) -> Entry:
    element = replace(symmetric_integers(magnitude_bits + 1, 2.0 ** (1 - magnitude_bits)), coding="magnitude")
    return Entry(Format(element, 16, E8M0, "floor", Microexponents(2)), "arXiv 2302.08007", _PUBLISHED)


def _turboquant(*magnitudes: float) -> Entry:
    fmt = Format(_mirrored(*magnitudes), None, F16, "rms", Scaled())
    return Entry(fmt, "TurboQuant, Lloyd-Max form", _PUBLISHED, steps="rotate=head:signs")


def _trellis(bits: int) -> Entry:
    fmt = Format(Trellis(bits), None, F16, "rms", Scaled())
    return Entry(fmt, "arXiv 2406.11235, with a codebook of our own", _PUBLISHED, steps="rotate=head:signs")


def _kivi(bits: int) -> Entry:
    return Entry(Format(_offset(0, 2**bits - 1), 32, F16, "minmax", Affine()), "jy-yuan/KIVI", _PLAIN)


def _cast(element: Grid, tensor_scale: bool = False) -> Format:
    return Format(element, None, F32, "none", Cast(), tensor_scale=tensor_scale)


_OCP, _OCP_PEERS = "OCP MX v1.0", "torchao, microxcaling, gfloat, MXFP K/V fork"
_GGML, _GGML_C = "ggml", "ggml's C, bit for bit"
_K_CHECK = "gguf's decoder; error against ggml's encoder"
_ROCM, _ROCM_C = "charlie12345/ROCmFPX", "the fork's C, bit for bit"
_PLAIN = "plain NumPy version"
_PUBLISHED = "plain NumPy version; Gaussian error"

_NVFP4 = Format(E2M1, 16, E4M3, "absmax", Scaled(Torchao()), tensor_scale=True, ggml=structs.NVFP4)
_GGML_E2M1 = replace(E2M1, negative_zero=False)
_Q8_0 = _in_ggml(Format(symmetric_integers(8), 32, F16, "absmax", Symmetric(), "away"), structs.Q8_0)
_IQ4_LEVELS = Codebook((-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113))
_IQ4_NL = _in_ggml(Format(_IQ4_LEVELS, 32, F16, "refit", Nonlinear(), "up"), structs.IQ4_NL)
_ROCMFP4_LEVELS = _mirrored(0, 1, 2, 3, 4, 6, 8, 10)
_NF4_LEVELS = Codebook(
    (
        *(-1, -0.6961928, -0.5250731, -0.3949175, -0.2844414, -0.1847734, -0.0910500, 0),
        *(0.0795803, 0.1609302, 0.2461123, 0.3379152, 0.4407098, 0.5626170, 0.7229568, 1),
    )
)
_HIF4_SCALES = Minifloat(6, 2, 48, "nan", signed=False, subnormals=False)

_ENTRIES: dict[str, Entry] = {
    "mxfp4": Entry(replace(_mx(E2M1), ggml=structs.MXFP4), _OCP, _OCP_PEERS),
    "mxfp6_e2m3": Entry(_mx(E2M3), _OCP, _OCP_PEERS),
    "mxfp6_e3m2": Entry(_mx(E3M2), _OCP, _OCP_PEERS),
    "mxfp8_e4m3": Entry(_mx(E4M3), _OCP, _OCP_PEERS),
    "mxfp8_e5m2": Entry(_mx(E5M2), _OCP, _OCP_PEERS),
    "mxint8": Entry(_mx(symmetric_integers(8, 2.0**-6)), _OCP, "microxcaling"),
    "nvfp4": Entry(
        _NVFP4,
        "NVIDIA",
        "torchao, compressed-tensors",
        {"compressed_tensors": replace(_NVFP4, scheme=Scaled(CompressedTensors()))},
    ),
    "rocmfp4": Entry(_rocm("Q4_0_ROCMFP4", _ROCMFP4_LEVELS, 16, "inward"), _ROCM, _ROCM_C),
    "rocmfp4_fast": Entry(_rocm("Q4_0_ROCMFP4_FAST", _ROCMFP4_LEVELS, 32, "inward"), _ROCM, _ROCM_C),
    "rocmfp3": Entry(_rocm("Q3_0_ROCMFPX", _mirrored(0, 1, 2, 4), 16, "inward"), _ROCM, _ROCM_C),
    "rocmfp6": Entry(_rocm("Q6_0_ROCMFPX", Integers(-32, 31, coding="magnitude"), 16, "away"), _ROCM, _ROCM_C),
    "rocmfp8": Entry(_rocm("Q8_0_ROCMFPX", symmetric_integers(8), 32, "away", "absmax"), _ROCM, _ROCM_C),
    "q4_0": _legacy(-8, 7, structs.Q4_0),
    "q4_1": _legacy(0, 15, structs.Q4_1),
    "q5_0": _legacy(-16, 15, structs.Q5_0),
    "q5_1": _legacy(0, 31, structs.Q5_1),
    "q8_0": Entry(_Q8_0, _GGML, _GGML_C, {"x86": replace(_Q8_0, scheme=Symmetric(direct=True), ties="even")}),
    "iq4_nl": Entry(_IQ4_NL, _GGML, _GGML_C, {"cache": _IQ4_NL, "search": replace(_IQ4_NL, scale="search")}, "search"),
    "ggml_mxfp4": Entry(_in_ggml(replace(_mx(_GGML_E2M1), ties="inward"), structs.MXFP4), _GGML, _GGML_C),
    "ggml_nvfp4": Entry(
        _in_ggml(Format(_GGML_E2M1, 16, E4M3, "absmax", Scaled(GgmlNvfp4()), "inward"), structs.NVFP4), _GGML, _GGML_C
    ),
    "q2_k": _k_quant(_offset(0, 3), 16, _offset(0, 15), structs.Q2_K),
    "q3_k": _k_quant(_offset(-4, 3), 16, _offset(-32, 31), structs.Q3_K),
    "iq4_xs": _k_quant(_IQ4_LEVELS, 32, _offset(-32, 31), structs.IQ4_XS),
    "q4_k": _k_quant(_offset(0, 15), 32, _offset(0, 63), structs.Q4_K),
    "q5_k": _k_quant(_offset(0, 31), 32, _offset(0, 63), structs.Q5_K),
    "q6_k": _k_quant(_offset(-32, 31), 16, Integers(-128, 127), structs.Q6_K),
    "mxint4": Entry(_mx(symmetric_integers(4, 2.0**-2), "rceil"), "arXiv 2510.25602", _PUBLISHED),
    "mxint6": Entry(_mx(symmetric_integers(6, 2.0**-4), "rceil"), "arXiv 2510.25602", _PUBLISHED),
    "nvint4": Entry(_two_level(symmetric_integers(4), scale_type=E4M3), "arXiv 2510.25602", _PUBLISHED),
    "four_over_six": Entry(replace(_NVFP4, scale="four_six"), "arXiv 2512.02010", _PUBLISHED),
    "if4": Entry(_int_or_float(E2M1), "arXiv 2603.28765", _PUBLISHED),
    "if6_e2m3": Entry(_int_or_float(E2M3), "arXiv 2603.28765", _PLAIN),
    "if6_e3m2": Entry(_int_or_float(E3M2), "arXiv 2603.28765", _PLAIN),
    "razer": Entry(_two_level(E2M1, *_razer(5, -5)), "arXiv 2501.04052", _PUBLISHED),
    "razer_weights": Entry(
        _two_level(E2M1, *_razer(5, -5, 8, -8), scale_type=Minifloat(3, 3, 3, "nan", signed=False)),
        "arXiv 2501.04052",
        _PUBLISHED,
    ),
    "hif4": Entry(
        Format(Integers(-7, 7, 0.25, "magnitude"), 64, _HIF4_SCALES, "absmax", HiFloat(4), "away"),
        "arXiv 2602.11287",
        _PUBLISHED,
    ),
    "mxfp4_plus": Entry(replace(_mx(E2M1), scheme=PreciseMaximum()), "arXiv 2510.14557", _PUBLISHED),
    "mxfp6_plus": Entry(replace(_mx(E2M3), scheme=PreciseMaximum()), "arXiv 2510.14557", _PLAIN),
    "mxfp8_plus": Entry(replace(_mx(E4M3), scheme=PreciseMaximum()), "arXiv 2510.14557", _PLAIN),
    "amxfp4": Entry(Format(E2M1, 32, E5M2, "absmax", ScalePerSign()), "aiha-lab/MX-QLLM", _PUBLISHED),
    "mxfp4_macro": Entry(Format(E2M1, 128, E8M0, "absmax", MacroBlock(16)), "arXiv 2603.08713", _PUBLISHED),
    "fp4_ue4m3": Entry(Format(E2M1, 16, E4M3, "absmax", Scaled()), "arXiv 2601.19026", _PUBLISHED),
    "fp4_ue5m3": Entry(Format(E2M1, 16, UE5M3, "absmax", Scaled()), "AMD Quark", _PUBLISHED),
    "mx4": _shared_microexponents(2),
    "mx6": _shared_microexponents(4),
    "mx9": _shared_microexponents(7),
    "nf4": Entry(Format(_NF4_LEVELS, 64, F32, "absmax", Scaled()), "arXiv 2305.14314", _PUBLISHED),
    "turboquant2": _turboquant(0.45278, 1.51042),
    "turboquant3": _turboquant(0.24509, 0.75601, 1.34391, 2.15195),
    "turboquant4": _turboquant(0.12840, 0.38805, 0.65676, 0.94234, 1.25623, 1.61805, 2.06902, 2.73259),
    "turboquant5": _turboquant(
        *(0.06589, 0.19805, 0.33138, 0.46670, 0.60493, 0.74714, 0.89457, 1.04878),
        *(1.21180, 1.38634, 1.57623, 1.78723, 2.02873, 2.31774, 2.69112, 3.26073),
    ),
    **{f"trellis{bits}": _trellis(bits) for bits in range(2, 7)},
    "kivi2": _kivi(2),
    "kivi4": _kivi(4),
    "fp8_e4m3": Entry(_cast(E4M3, tensor_scale=True), "FP8 with a scale per tensor", "ml_dtypes"),
    "fp8_e5m2": Entry(_cast(E5M2, tensor_scale=True), "FP8 with a scale per tensor", "ml_dtypes"),
    "fp8_channel": Entry(Format(E4M3, None, F32, "absmax", Scaled()), "FP8 with a scale per row", _PLAIN),
    **{
        f"int{bits}": Entry(
            Format(symmetric_integers(bits), None, F16, "absmax", Scaled()), "integers with a scale per row", _PLAIN
        )
        for bits in (4, 6, 7, 8)
    },
    "deepseek_fp8": Entry(Format(E4M3, (128, 128), F32, "absmax", Scaled()), "deepseek-ai/DeepSeek-V3", _PLAIN),
    "f16": Entry(_cast(F16), "IEEE 754", "NumPy"),
    "bf16": Entry(_cast(BF16), "bfloat16", "ml_dtypes"),
    "none": Entry(_cast(F32), "float32, unchanged", "the identity"),
}


def _named(name: str, entry: Entry) -> Entry:
    variants = {key: replace(own, origin=f"{name}:variant={key}") for key, own in entry.variants.items()}
    return replace(entry, format=replace(entry.format, origin=name), variants=variants)


CATALOGUE = {name: _named(name, entry) for name, entry in _ENTRIES.items()}
ALIASES = {"mxfp6": "mxfp6_e2m3", "mxfp8": "mxfp8_e4m3", "if6": "if6_e2m3", "fp8": "fp8_e4m3", "fp16": "f16"}
