"""python -m tests.benchmarks [SECTION ...]: speeds as ratios to the peers that are installed, all in one run."""

import argparse
import tempfile
from pathlib import Path

import jax

from mxlab.models import synthetic
from mxlab.options import DEFAULT_MODEL
from tests.benchmarks import arrays, models, quality

USUAL = [
    arrays.formats,
    arrays.packing,
    arrays.rotations,
    arrays.compare,
    models.measure,
    models.predict,
    models.commands,
    models.scaling,
]
ON_REQUEST = [models.size, quality.accuracy, quality.picks, quality.gains]
SECTIONS = {section.__name__: section for section in USUAL + ON_REQUEST}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("sections", nargs="*", help=f"of {', '.join(SECTIONS)}; by default, all but the last four")
parser.add_argument("--model", default=DEFAULT_MODEL)
parser.add_argument("--random", action="store_true", help="random weights of SmolLM2-135M's shape: needs no network")
parser.add_argument("--ggml", help="the path of libggml-base.so, to time ggml's C")
parser.add_argument("--formats", type=lambda text: text.split(","))
parser.add_argument("--sizes", type=lambda text: text.split(","), default=list(arrays.SHAPES))
parser.add_argument("--seed", type=int, default=1)
parser.add_argument("--text", help="for accuracy, picks and gains")
parser.add_argument("--count", type=int, help="for accuracy: only the first configurations")
parser.add_argument("--keep", help="for accuracy: a folder to keep its results in")
options = parser.parse_args()
if unknown := set(options.sections) - set(SECTIONS):
    parser.error(f"there is no section {min(unknown)}")

print(f"JAX {jax.__version__} on {jax.local_device_count()} × {jax.devices()[0].device_kind}")
with tempfile.TemporaryDirectory() as scratch:
    options.scratch = Path(scratch)
    if options.random:
        options.model = str(synthetic.write_checkpoint(options.scratch / "model", **models.SMOLLM2))
    for section in [SECTIONS[name] for name in options.sections] or USUAL:
        section(options)
