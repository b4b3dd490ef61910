"""Every kernel and model stage lowers for CUDA and TPU. Lowering needs neither device."""

import importlib
import pkgutil

import jax
import pytest

import mxlab
from tests.helpers import SMALL, gaussian

PLATFORMS = ("cuda", "tpu")


@pytest.fixture(autouse=True)
def as_on_an_accelerator(monkeypatch):
    jax.clear_caches()
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    yield
    jax.clear_caches()


def lowered(function, *arguments, **options):
    return jax.export.export(function, platforms=PLATFORMS)(*arguments, **options).mlir_module()


def test_formats_lower_without_the_casts_that_compilers_drop(format_names):
    for name in format_names:
        both = jax.jit(lambda x, name=name: (mxlab.fake_quantize(x, name), mxlab.dequantize(mxlab.quantize(x, name))))
        text = lowered(both, gaussian(4, 256))
        assert not any(kind in text for kind in ("xbf16>", "xf16>", "xf8E", "xf4E", "xf64>")), name


def test_every_jitted_function_lowers_at_full_precision(family, tiny, square, tmp_path, monkeypatch):
    calls, names = {}, set()

    def recording(name, function):
        def call(*arguments, **options):
            if not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(arguments)):
                calls.setdefault(name, (function, arguments, options))
            return function(*arguments, **options)

        return call

    for info in pkgutil.walk_packages(mxlab.__path__, "mxlab."):
        if not info.name.endswith(("__main__", ".arrays", ".codec", ".pages")):
            module = importlib.import_module(info.name)
            for name, function in vars(module).items():
                if isinstance(function, jax.stages.Wrapped):
                    names.add(f"{info.name}.{name}")
                    monkeypatch.setattr(module, name, recording(f"{info.name}.{name}", function))
    mxlab.sweep(
        tiny,
        kv="q4_0:balance=matrix:axis=tokens:sink=1",
        weights="q4_0:awq:gptq",
        activations="q8_0",
        method="both",
        **SMALL,
    )
    mxlab.sweep(tiny, against=mxlab.export(tiny, weights="nvfp4", out=tmp_path / "nvfp4", quiet=True), **SMALL)
    mxlab.export(square, like="q4_0", out=tmp_path / "best.gguf", **SMALL)
    mxlab.sweep(square, weights="q4_0:scale=mse:rotate_outputs:guided", **SMALL)
    mxlab.compare(gaussian(4, 64), "nvfp4")
    for name in ("gpt_oss", "qwen3_5"):
        mxlab.sweep(family(name)[1], k="q8_0", **SMALL)
    mxlab.define_format("listed", element=[-1, 0, 1])
    objective = mxlab.Study(tiny, **SMALL).objective(k="listed")
    jax.grad(objective.measured)(objective.parameters)
    mxlab.sweep(family("gpt_oss")[1], activations="q8_0", method="predict", **SMALL)
    # These run only inside other jitted functions or a gradient, and multiply no matrices or are lowered with those.
    inner = {"feedback.compensated", "gradients._tangent"}
    assert names - set(calls) == {f"mxlab.recipes.{name}" for name in inner}
    for name, (function, arguments, options) in calls.items():
        products = [
            line for line in lowered(function, *arguments, **options).splitlines() if "stablehlo.dot_general" in line
        ]
        assert all("HIGHEST, HIGHEST" in line for line in products), name
