"""The manual's examples run, with a small random model in place of any from the hub."""

import ast
import doctest
import re
import shlex

import pytest
from typer.testing import CliRunner

import mxlab
from mxlab import cli
from mxlab.checkpoints import source
from mxlab.options import RunOptions
from mxlab.recipes.roundings import ROUNDINGS
from mxlab.recipes.steps import STEPS
from mxlab.recipes.steps.matrices import BalanceByMatrix, BalanceOfWeights
from tests import generated
from tests.helpers import SMALL

PAGES = [generated.ROOT / "README.md", *sorted((generated.ROOT / "docs").glob("*.md"))]
# Each part may import those before it.
LAYERS = "errors files strings bundle sites options formats recipes metrics intervals checkpoints models text plans"
LAYERS += " engine exports results plots tasks cli"


def examples(page):
    return re.findall(r"```(python|sh|toml)\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.stem)
def test_examples(page, tiny, square, tmp_path, monkeypatch):
    locate, names = source.locate, {"__name__": "__main__"}
    model, parse = square if page.stem == "README" else tiny, RunOptions.parse.__func__
    monkeypatch.setattr(
        RunOptions,
        "parse",
        classmethod(lambda cls, given: parse(cls, SMALL | {name: x for name, x in given.items() if x is not None})),
    )
    monkeypatch.setattr(
        source, "locate", lambda name, check: model if name.startswith("HuggingFaceTB/") else locate(name, check)
    )
    monkeypatch.setattr("mxlab.plots.gallery._drawers", lambda _: {})
    monkeypatch.chdir(tmp_path)
    for language, code in examples(page):
        if language == "toml":
            (tmp_path / code.split()[1]).write_text(code)
        elif language == "python":
            for library in re.findall(r"^(?:import|from) (transformers|distributed|optax)", code, re.MULTILINE):
                pytest.importorskip(library)
            exec(code.replace("HuggingFaceTB/SmolLM2-135M", str(model)), names)
        else:
            for line in re.findall(r"^mxlab (.*)", code, re.MULTILINE):
                done = CliRunner().invoke(cli.app, shlex.split(line, comments=True), catch_exceptions=False)
                assert done.exit_code == 0, done.output


@pytest.mark.parametrize("kind", ["qwen3_next", "deepseek_v3"])
def test_the_way_to_capture_other_architectures(kind, tmp_path):
    transformers = pytest.importorskip("transformers")
    from tests.models import families

    settings = {key: value for key, value in families.BASE.items() if key != "head_dim"} | {"num_key_value_heads": 4}
    hybrid = families.EXPERTS | {"layer_types": [families.LINEAR, families.FULL], "shared_expert_intermediate_size": 32}
    config = transformers.AutoConfig.for_model(kind, **settings | (hybrid if kind == "qwen3_next" else {}))
    folder, names = families.save(transformers.AutoModelForCausalLM.from_config(config), tmp_path), {}
    exec(
        examples(generated.ROOT / "docs" / "models.md")[-1][1].replace("HuggingFaceTB/SmolLM2-135M", str(folder)), names
    )
    assert {"1.k", "1.v"} < set(names["tensors"])


def test_generated_files_are_current():
    for path, text in generated.contents().items():
        assert path.read_text("utf-8") == text, "run python -m tests.generated"


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text("utf-8")):
            assert (page.parent / target).exists(), (page.name, target)


def test_imports_run_one_way():
    package, order = generated.ROOT / "mxlab", LAYERS.split()
    for path in (path for path in package.rglob("*.py") if path.parent != package or not path.stem.startswith("__")):
        allowed = order[: order.index(path.relative_to(package).parts[0].removesuffix(".py")) + 1]
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("mxlab"):
                assert set(node.module.split(".")[1:2] or [name.name for name in node.names]) <= set(allowed), path


@pytest.mark.parametrize(
    "part", [*STEPS, BalanceByMatrix, BalanceOfWeights, *ROUNDINGS], ids=lambda part: part.__name__
)
def test_each_step_and_rounding_has_an_example_that_runs(part, tiny):
    names = {"mxlab": mxlab, "model": tiny, "small": SMALL}
    example = doctest.DocTestParser().get_doctest(part.__doc__, names, part.__name__, None, 0)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted and not failed
