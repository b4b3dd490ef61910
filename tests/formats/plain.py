"""Slow float64 versions of the research formats, one block at a time, written from their definitions."""

import ml_dtypes
import numpy as np
from scipy.stats import norm


def magnitudes(exponent_bits, mantissa_bits, bias, top):
    codes = np.arange(2 ** (exponent_bits + mantissa_bits))
    exponent, mantissa = codes >> mantissa_bits, codes % 2**mantissa_bits
    values = ((exponent > 0) + mantissa / 2**mantissa_bits) * 2.0 ** (np.maximum(exponent, 1) - bias)
    return values[values <= top]


E2M1, E2M3, E3M2 = magnitudes(2, 1, 1, 6), magnitudes(2, 3, 1, 7.5), magnitudes(3, 2, 3, 28)
E4M3, E5M2 = magnitudes(4, 3, 7, 448), magnitudes(5, 2, 15, 57344)
E3M3, UE5M3 = magnitudes(3, 3, 3, 28), magnitudes(5, 3, 15, 114688)
NF4 = np.array([-1, -0.6961928, -0.5250731, -0.3949175, -0.2844414, -0.1847734, -0.09105, 0, 0.0795803, 0.1609302,
                0.2461123, 0.3379152, 0.4407098, 0.562617, 0.7229568, 1])  # fmt: skip


def nearest(u, levels):
    return levels[np.abs(np.asarray(u)[..., None] - levels).argmin(-1)]


def signed(levels):
    return np.concatenate([levels, -levels])


def scaled(x, scale, levels):
    return scale * nearest(x / scale, levels) if scale else 0 * x


def best(x, candidates, weights=1):
    return min(candidates, key=lambda y: np.sum(weights * (x - y) ** 2))


def top(x):
    return np.abs(x).max()


def bf16(x):
    return float(np.float32(x).astype(ml_dtypes.bfloat16))


def f16(x):
    return float(np.float16(x))


def mxint(bits):
    most = 2 ** (bits - 1) - 1
    return lambda x, _: scaled(x, 2 ** np.ceil(np.log2(top(x) / most)), np.arange(-most, most + 1))


def two_level(x, tensor_scale, aim, levels, scale_type=E4M3):
    return scaled(x, tensor_scale * nearest(top(x) / (aim * tensor_scale), scale_type), levels)


def int_or_float(grid, most):
    choices = [signed(grid), np.arange(-most, most + 1) * grid[-1] / most]
    return lambda x, peak: best(x, [two_level(x, peak / (grid[-1] * 448), grid[-1], levels) for levels in choices])


def razer(extras, scale_type):
    def quantize(x, peak):
        t = peak / (6 * scale_type[-1])
        return best(x, [two_level(x, t, max(6, abs(v)), np.append(signed(E2M1), v), scale_type) for v in extras])

    return quantize


def hif4(x, _):
    ideal = bf16(top(x) * bf16(1 / 7))
    step = 2 ** (np.floor(np.log2(ideal)) - 2)
    scale = np.round(ideal / step) * step
    u = np.abs(x) * bf16(1 / scale)
    outer = np.repeat(np.where(u.reshape(-1, 8).max(1) >= 4, 2, 1), 8)
    inner = np.repeat(np.where((u / outer).reshape(-1, 4).max(1) >= 2, 2, 1), 4)
    return np.sign(x) * np.minimum(np.floor(4 * u / outer / inner + 0.5) / 4, 1.75) * scale * outer * inner


def microexponents(bits):
    def quantize(x, _):
        exponent = np.floor(np.log2(top(x)))
        lower = np.repeat((np.abs(x) < 2**exponent).reshape(-1, 2).all(1), 2)
        step = 2 ** (exponent - lower - bits + 1)
        return np.clip(np.round(x / step), 1 - 2**bits, 2**bits - 1) * step

    return quantize


def mx_plus(grid, bits):
    def quantize(x, _):
        binade = 2 ** np.floor(np.log2(grid[-1]))
        scale = 2 ** np.floor(np.log2(top(x))) / binade
        y, index = scaled(x, scale, signed(grid)), np.abs(x).argmax()
        y[index] = scaled(x[index], scale, signed(binade * (1 + np.arange(2 ** (bits - 1)) / 2 ** (bits - 1))))
        return y

    return quantize


def amxfp4(x, _):
    up, down = (nearest(max(extreme, 0) / 6, E5M2) or 1 for extreme in (x.max(), -x.min()))
    return np.where(x > 0, scaled(x, up, signed(E2M1)), scaled(x, down, signed(E2M1)))


def macro_block(x, factor):
    parts = [scaled(part, 2 ** np.ceil(np.log2(top(part) / 7)), signed(E2M1)) for part in (x * factor).reshape(-1, 16)]
    return np.concatenate(parts) / factor


def lloyd_max(bits):
    levels = np.linspace(-2, 2, 2**bits)
    for _ in range(8000):
        edges = np.concatenate([[-np.inf], (levels[1:] + levels[:-1]) / 2, [np.inf]])
        levels = -np.diff(norm.pdf(edges)) / np.diff(norm.cdf(edges))
    return lambda x, _: scaled(x, f16(np.sqrt(np.mean(x**2))), levels)


def kivi(bits):
    def quantize(x, _):
        step = np.ptp(x) / (2**bits - 1)
        return np.round((x - x.min()) / step) * f16(step) + f16(x.min())

    return quantize


def row_integers(largest):
    return lambda x, _: scaled(x, f16(top(x) / largest), np.arange(-largest, largest + 1))


def fp8(x, _):
    return scaled(x, top(x) / 448, signed(E4M3))


# recipe: (tile, function of a block and the tensor's peak, bits per value without the tensor scale)
PLAIN = {
    "mxint4": ((1, 32), mxint(4), 4.25),
    "mxint6": ((1, 32), mxint(6), 6.25),
    "nvint4": ((1, 16), lambda x, peak: two_level(x, peak / (7 * 448), 7, np.arange(-7, 8)), 4.5),
    "nvfp4:block=16x16": ((16, 16), lambda x, peak: two_level(x, peak / 2688, 6, signed(E2M1)), 4 + 8 / 256),
    "four_over_six": (
        (1, 16),
        lambda x, peak: best(x, [two_level(x, peak / 1536, aim, signed(E2M1)) for aim in (6, 4)]),
        4.5,
    ),
    "if4": ((1, 16), int_or_float(E2M1, 7), 4.5),
    "if6_e2m3": ((1, 16), int_or_float(E2M3, 31), 6.5),
    "if6_e3m2": ((1, 16), int_or_float(E3M2, 31), 6.5),
    "razer": ((1, 16), razer([5, -5], E4M3), 4.5),
    "razer_weights": ((1, 16), razer([5, -5, 8, -8], E3M3), 4.5),
    "hif4": ((1, 64), hif4, 4.5),
    "mxfp4_plus": ((1, 32), mx_plus(E2M1, 4), 4.5),
    "mxfp6_plus": ((1, 32), mx_plus(E2M3, 6), 6.5),
    "mxfp8_plus": ((1, 32), mx_plus(E4M3, 8), 8.5),
    "amxfp4": ((1, 32), amxfp4, 4.5),
    "mxfp4_macro": ((1, 128), lambda x, _: macro_block(x, np.floor(np.frexp(6 / top(x))[0] * 512) / 256), 4.5625),
    "mxfp4_macro:scale=mse": ((1, 128), lambda x, _: best(x, [macro_block(x, 1 + m / 16) for m in range(16)]), 4.5625),
    "fp4_ue5m3": ((1, 16), lambda x, _: two_level(x, 1, 6, signed(E2M1), UE5M3), 4.5),
    "mx4": ((1, 16), microexponents(2), 4),
    "mx6": ((1, 16), microexponents(4), 6),
    "mx9": ((1, 16), microexponents(7), 9),
    "nf4": ((1, 64), lambda x, _: scaled(x, top(x), NF4), 4.5),
    "turboquant2:rotate=none": ((1, 256), lloyd_max(2), 2.0625),
    "turboquant3:rotate=none": ((1, 256), lloyd_max(3), 3.0625),
    "turboquant4:rotate=none": ((1, 256), lloyd_max(4), 4.0625),
    "turboquant5:rotate=none": ((1, 256), lloyd_max(5), 5.0625),
    "fp4_ue4m3": ((1, 16), lambda x, _: two_level(x, 1, 6, signed(E2M1)), 4.5),
    "kivi2": ((1, 32), kivi(2), 3),
    "kivi4": ((1, 32), kivi(4), 5),
    "fp8_e4m3": ((1, 256), lambda x, peak: scaled(x, peak / 448, signed(E4M3)), 8),
    "fp8_e5m2": ((1, 256), lambda x, peak: scaled(x, peak / 57344, signed(E5M2)), 8),
    "fp8_channel": ((1, 256), fp8, 8.125),
    **{f"int{bits}": ((1, 256), row_integers(2 ** (bits - 1) - 1), bits + 1 / 16) for bits in (4, 6, 7, 8)},
    "deepseek_fp8": ((128, 128), fp8, 8 + 32 / 128**2),
    "mxfp4:scale=mse": ((1, 32), lambda x, _: best(x, [scaled(x, 2.0**k, signed(E2M1)) for k in range(-16, 12)]), 4.25),
    "nvfp4:scale=mse": (
        (1, 16),
        lambda x, peak: best(x, [scaled(x, s * peak / 2688, signed(E2M1)) for s in E4M3[8:]]),
        4.5,
    ),
}


def by_tiles(x, tile, function):
    x = x.astype(np.float64)
    y, peak = np.empty_like(x), top(x)
    for row in range(0, x.shape[0], tile[0]):
        for column in range(0, x.shape[1], tile[1]):
            where = np.s_[row : row + tile[0], column : column + tile[1]]
            y[where] = function(x[where].ravel(), peak).reshape(tile)
    return y
