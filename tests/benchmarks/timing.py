"""Clocks and tables for the benchmarks."""

import math
import os
import subprocess
import sys
import time
from typing import NamedTuple

import jax
import pandas as pd

from mxlab.results import display


def seconds(function):
    start = time.perf_counter()
    jax.block_until_ready(function())
    return time.perf_counter() - start


def cold_and_warm(function, budget=0.25):
    """The first call, which compiles, and the best of the calls that fit in `budget` seconds."""
    cold, warm = seconds(function), [seconds(function)]
    while sum(warm) < budget:
        warm.append(seconds(function))
    return cold, min(warm)


def rate(function, values):
    """Millions of values a second, warm."""
    return values / cold_and_warm(function)[1] / 1e6


class Process(NamedTuple):
    seconds: float
    gigabytes: float


def process(*words, module="mxlab"):
    """A whole command, with start-up and compilation."""
    start = time.perf_counter()
    child = subprocess.Popen([sys.executable, "-m", module, *map(str, words)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    assert status == 0, words
    return Process(time.perf_counter() - start, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9)


def show(title, rows):
    table = pd.DataFrame(rows).map(
        lambda x: ("" if math.isnan(x) else display.figure(x)) if isinstance(x, float) else x
    )
    print(f"\n## {title}\n\n{display.as_text(table)}", flush=True)
