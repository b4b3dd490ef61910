"""Where integers beat floats: the error model of arXiv 2510.25602."""

import math

import scipy.optimize

from mxlab.errors import InputError
from mxlab.formats.custom import parse_element
from mxlab.formats.grids import Minifloat


def crossover(element: str, overshoot: float, exact_peak_block: int | None = None) -> tuple[float, float]:
    """The crest factor below which integers beat the float `element` of as many bits, and the SQNR there in dB.

    `overshoot` is the stored scale over the ideal one. Where a fine scale makes the peak of each block exact,
    give the block's length.
    """
    grid = parse_element(element)
    if not isinstance(grid, Minifloat):
        raise InputError(f"{element!r} is not a float element such as 'e2m1'")
    exact_share = 1 / exact_peak_block if exact_peak_block else 0.0

    def integer_sqnr(crest: float) -> float:
        return 4.78 + 6.02 * grid.bits - 20 * math.log10(overshoot * crest) - 10 * math.log10(1 - exact_share)

    def float_sqnr(crest: float) -> float:
        least_normal = overshoot * crest * grid.least_normal / grid.largest
        subnormal_share = math.erf(least_normal / math.sqrt(2))
        normal_energy = 1 - subnormal_share + least_normal * math.sqrt(2 / math.pi) * math.exp(-(least_normal**2) / 2)
        error = max(normal_energy - crest**2 * exact_share, 0) / 24 + subnormal_share * least_normal**2 / 12
        return -10 * math.log10(error / 4**grid.mantissa_bits)

    try:
        crest = scipy.optimize.brentq(lambda crest: integer_sqnr(crest) - float_sqnr(crest), 1, 64)
    except ValueError:
        raise InputError(f"integers and {element} don't cross at a crest factor from 1 to 64") from None
    return crest, integer_sqnr(crest)
