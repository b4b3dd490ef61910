"""Optional inputs. `--shared DIR` names the reference vectors and corpus; `--no-skips` makes a skip a failure."""

from pathlib import Path

import jax
import pytest
from hypothesis import settings

from mxlab.formats.catalogue import CATALOGUE
from mxlab.models import synthetic
from tests.helpers import one_format_of_each_kind
from tests.models import families

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--shared", help="folder with reference/vectors and corpus")
    parser.addoption("--llama-cpp", help="prefix of a llama.cpp installation, with bin and lib")
    parser.addoption("--llama-cpp-source", help="llama.cpp's source tree, with its converter and vocabularies")
    parser.addoption("--real", action="store_true", help="run the tests that download pretrained models")
    parser.addoption("--all-figures", action="store_true", help="with --real, reproduce every reference figure")
    parser.addoption("--slow", action="store_true", help="run the slow modules too")
    parser.addoption("--exhaustive", action="store_true", help="run every case, and not only one of each kind")
    parser.addoption("--no-skips", action="store_true", help="fail any test that would be skipped")


def pytest_collection_modifyitems(config, items):
    left_out = [mark for mark in ("all_figures", "slow", "exhaustive") if not config.getoption(mark)]
    items[:] = [item for item in items if not any(map(item.get_closest_marker, left_out))]


@pytest.fixture
def format_names(request):
    return list(CATALOGUE) if request.config.getoption("exhaustive") else one_format_of_each_kind()


def pytest_runtest_setup(item):
    if item.get_closest_marker("real") and not item.config.getoption("--real"):
        pytest.skip("downloads a model; pass --real")


def _forbid_skip(config, report):
    if report.skipped and config.getoption("--no-skips"):
        report.outcome = "failed"
        report.longrepr = f"skipped, which --no-skips forbids: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _forbid_skip(item.config, (yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _forbid_skip(collector.config, (yield))


@pytest.fixture(scope="session")
def llama_cpp(request):
    if not request.config.getoption("--llama-cpp"):
        pytest.skip("needs llama.cpp; pass --llama-cpp=PREFIX")
    return Path(request.config.getoption("--llama-cpp")).resolve()


@pytest.fixture(autouse=True, scope="module")
def compilation(request, tmp_path_factory):
    """Small models spend their time compiling, here and in child processes. Exactness gets the usual compiler."""
    exact = request.path.parent.name == "formats" or request.path.stem.endswith("_figures")
    run_folder = (
        tmp_path_factory.getbasetemp().parent
        if hasattr(request.config, "workerinput")
        else tmp_path_factory.getbasetemp()
    )
    settings = {
        "jax_disable_most_optimizations": not exact,
        "jax_compilation_cache_dir": str(run_folder / "compiled"),
        "jax_persistent_cache_min_compile_time_secs": 1e9 if exact else 0.0,
    }
    with pytest.MonkeyPatch.context() as patch:
        for name, value in settings.items():
            jax.config.update(name, value)
            patch.setenv(name.upper(), str(value))
        yield
    # Thousands of live executables would pass the kernel's limit on memory maps.
    jax.clear_caches()


@pytest.fixture(scope="session")
def shared(request):
    if not request.config.getoption("--shared"):
        pytest.skip("needs the reference data; pass --shared=DIR")
    return Path(request.config.getoption("--shared")).resolve()


@pytest.fixture(scope="session")
def family(tmp_path_factory):
    """family(name, **changes) gives transformers' small random model and its folder."""
    pytest.importorskip("transformers")
    root = tmp_path_factory.mktemp("families")
    return lambda name, **changes: families.built(name, root, **changes)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a two-layer random Llama."""
    return synthetic.write_checkpoint(tmp_path_factory.mktemp("models") / "tiny")


@pytest.fixture(scope="session")
def square(tmp_path_factory):
    """The same with linear layers of one shape, so that each slow encoder compiles once."""
    shapes = {"intermediate_size": 128, "num_attention_heads": 2}
    return synthetic.write_checkpoint(tmp_path_factory.mktemp("models") / "square", **shapes)


@pytest.fixture(scope="session")
def llama_cpp_source(request):
    if not request.config.getoption("--llama-cpp-source"):
        pytest.skip("needs llama.cpp's converter; pass --llama-cpp-source=DIR")
    return Path(request.config.getoption("--llama-cpp-source")).resolve()
