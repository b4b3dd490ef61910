"""The built-in steps."""

from mxlab.recipes.step import Step
from mxlab.recipes.steps.gains import Awq, Center, Smooth
from mxlab.recipes.steps.matrices import Balance, Wush
from mxlab.recipes.steps.orthogonal import Interleave, Rotate, RotateOutputs, Signs

STEPS: tuple[type[Step], ...] = (Center, Smooth, Balance, Awq, Wush, Interleave, Signs, Rotate, RotateOutputs)
