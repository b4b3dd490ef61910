"""A checkpoint means what its own runtime takes it to mean."""

import copy
import json
import shutil

import numpy as np
import pytest
import safetensors.numpy

import mxlab
from mxlab.checkpoints import safetensors_files
from mxlab.models import decoder, gguf_settings, synthetic
from mxlab.models import families as readers
from mxlab.models.model import open_model
from mxlab.plans import llama_cpp as caches
from mxlab.plans.slots import Slot
from tests.helpers import SMALL, assert_close, convert, edited, experiment_of, llama_perplexity, rewritten
from tests.models import families

TOKENS = np.random.default_rng(0).integers(3, 257, (2, 150))
TEXT = mxlab.bundled("data/evaluation.txt")


def read(config):
    try:
        return readers.from_config(config)
    except mxlab.InputError:
        return None


@pytest.mark.parametrize("name", families.MODELS)
def test_a_setting_that_is_left_out_takes_transformers_default(name):
    transformers = pytest.importorskip("transformers")
    kind, settings = families.MODELS[name]
    whole, compared = ({} if kind == "gpt2" else families.BASE) | settings, 0
    for given in ({}, *({key: value for key, value in whole.items() if key != out} for out in whole)):
        try:
            completed = transformers.AutoConfig.for_model(kind, **copy.deepcopy(given)).to_dict()
        except Exception:
            continue
        assert read(given | {"model_type": kind}) == read(completed), set(whole) - set(given)
        compared += read(completed) is not None
    assert compared > len(whole) / 2


YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 8.0}


@pytest.mark.parametrize(
    ("name", "drop", "changes"),
    [
        ("qwen2", (), {"original_max_position_embeddings": 16}),
        ("qwen3", (), {"original_max_position_embeddings": 32, "rope_parameters": YARN}),
        ("llama", (), {"original_max_position_embeddings": 16}),
        ("qwen2", (), {"rope_parameters": YARN | {"factor": None, "original_max_position_embeddings": 64}}),
        ("qwen2", (), {"rope_parameters": YARN | {"beta_fast": 4, "beta_slow": 2}}),
        ("gpt_oss", ("rope_parameters",), {}),
        ("llama", (), {"hidden_activation": "gelu"}),
        ("gemma3", (), {"hidden_act": "silu"}),
        ("gemma3", (), {"rope_parameters": {families.FULL: YARN | {"truncate": False}}}),
        ("gemma3", ("rope_parameters",), {"rope_scaling": {"type": "linear", "factor": 8.0}}),
        ("gpt2", (), {"num_attention_heads": 4}),
    ],
)
def test_unusual_settings_against_transformers(family, tmp_path, name, drop, changes):
    transformers, torch = pytest.importorskip("transformers"), pytest.importorskip("torch")
    folder = edited(family(name)[1], tmp_path, drop, **changes)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    with torch.no_grad():
        assert_close(decoder.logits(open_model(folder), TOKENS), theirs(input_ids=torch.tensor(TOKENS)).logits)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("llama", {"mlp_bias": False}, "makes transformers ignore"),
        ("qwen3", {"attention_bias": False}, "makes transformers ignore"),
        ("llama", {"per_layer_config": {"0": {"rms_norm_eps": 1}}}, "per_layer_config"),
        ("llama", {"transformers_weights": "other.safetensors"}, "transformers_weights"),
        ("qwen2", {"rope_parameters": {families.FULL: YARN}}, "rope_parameters"),
        ("qwen3_moe", {"layer_types": [families.SLIDING, families.FULL]}, "layer_types"),
    ],
)
def test_settings_that_are_refused(family, tmp_path, name, changes, message):
    with pytest.raises(mxlab.InputError, match=message):
        open_model(edited(family(name)[1], tmp_path, **changes))


def shards(tiny, folder, **files):
    """A copy of the model in these shards, whose index names the first that has a tensor."""
    shutil.copytree(tiny, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    for name, tensors in files.items():
        safetensors.numpy.save_file(tensors, folder / name)
    weight_map = {key: name for name, tensors in reversed(files.items()) for key in tensors}
    (folder / safetensors_files.INDEX).write_text(json.dumps({"weight_map": weight_map}))
    return open_model(folder)


def test_a_tied_table_under_the_head_s_name_and_a_tensor_in_two_shards(tiny, tmp_path):
    tensors = {name: np.float32(own.read()) for name, own in safetensors_files.open_folder(tiny)[0].items()}
    expected, stale = decoder.logits(open_model(tiny), TOKENS), {"model.norm.weight": np.zeros(128, np.float32)}
    renamed = {name.replace("model.embed_tokens", "lm_head"): x for name, x in tensors.items()}
    np.testing.assert_array_equal(decoder.logits(shards(tiny, tmp_path / "tied", a=renamed), TOKENS), expected)
    stale |= {"model.layers.0.input_layernorm.weight": tensors.pop("model.layers.0.input_layernorm.weight")}
    right, wrong = shards(tiny, tmp_path / "1", a=tensors, b=stale), shards(tiny, tmp_path / "2", b=stale, a=tensors)
    np.testing.assert_array_equal(decoder.logits(right, TOKENS), expected)
    assert not decoder.logits(wrong, TOKENS).any() and right.fingerprint != wrong.fingerprint


@pytest.fixture(scope="module")
def files(family, llama_cpp_source, tmp_path_factory):
    changes = {"qwen2": {"use_sliding_window": False, "head_dim": 16}, "gpt_oss": {}, "gemma4": {}}
    root = tmp_path_factory.mktemp("files")
    folders = [shutil.copytree(family(name, **own)[1], root / name) for name, own in changes.items()]
    return dict(zip(changes, convert(llama_cpp_source, "f32", *folders), strict=True))


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("qwen2", {"rope.scaling.yarn_beta_fast": 4.0, "rope.scaling.yarn_beta_slow": 2.0}),
        ("qwen2", {"rope.scaling.yarn_attn_factor": 2.0, "rope.scaling.yarn_truncate": False}),
        ("qwen2", {"rope.scaling.attn_factor": 1.5, "rope.scaling.original_context_length": None}),
        ("qwen2", {"rope.scaling.type": None}),
        ("qwen2", {"rope.scaling.type": None, "rope.scaling.factor": None, "rope.scale_linear": 4.0}),
        ("qwen2", {"rope.scaling.type": "none", "attention.sliding_window": 8}),
        ("qwen2", {"tokenizer.ggml.add_bos_token": True, "tokenizer.ggml.bos_token_id": None}),
        ("gpt_oss", {}),
        ("gemma4", {"final_logit_softcapping": None, "tokenizer.ggml.add_bos_token": True}),
    ],
)
def test_gguf_keys_against_llama_cpp(files, llama_cpp, tmp_path, name, changes):
    file = rewritten(files[name], tmp_path / "m.gguf", **changes)
    ours = mxlab.sweep(file, k="none", text=TEXT, context=128, chunks=8, quiet=True)["ppl"].item()
    assert ours == pytest.approx(llama_perplexity(llama_cpp, file, TEXT, context=128, chunks=8)[0], rel=3e-4)


def test_gemma_4_starts_with_bos_whatever_its_tokenizer_says(family, files, tmp_path):
    file = rewritten(files["gemma4"], tmp_path / "m.gguf", **{"tokenizer.ggml.add_bos_token": False})
    for model in (family("gemma4")[1], file):
        plain = experiment_of(model, bos=False).chunks.ravel()
        assert list(plain) == synthetic.byte_tokenizer().encode(TEXT.read_text()).ids[:128]
        assert experiment_of(model).chunks.tolist() == [[1, *plain[:63]], [1, *plain[64:127]]]


def test_bos_on_request(tiny, tmp_path):
    with pytest.raises(mxlab.InputError, match="names no BOS token"):
        experiment_of(tiny, bos=True)
    experiment = experiment_of(edited(tiny, tmp_path, bos_token_id=300), bos=True)
    assert (experiment.chunks[:, 0] == 300).all() and (experiment.calibration_chunks[:, 0] == 300).all()
    assert experiment.provenance()["bos"] == "300" and " --bos" in experiment.options.command("sweep")
    assert 300 not in experiment_of(tmp_path).chunks


def test_llama_cpp_rotates_its_sliding_and_its_full_cache_apart():
    def keys(**sizes):
        config = {"model_type": "gemma4_text", "num_hidden_layers": 6, **sizes}
        recipes = caches.cache(readers.from_config(config), "q4_0")
        return [recipes[Slot(layer, site)] for layer, site in ((0, "k"), (5, "k"), (5, "v"))]

    assert keys(head_dim=256, global_head_dim=512) == ["q4_0:rotate=256", "q4_0:rotate=512", "q4_0:rotate=64"]
    assert keys(head_dim=32, global_head_dim=64) == ["q4_0"] * 3


def test_a_tensor_that_llama_cpp_would_not_load():
    metadata = {"general.architecture": "qwen3", "qwen3.embedding_length": 8, "qwen3.attention.head_count": 1}
    metadata |= {"qwen3.attention.layer_norm_rms_epsilon": 1e-6, "qwen3.block_count": 1, "qwen3.context_length": 8}
    with pytest.raises(mxlab.InputError, match="no place for the tensor rope_freqs"):
        gguf_settings.architecture(metadata, {"rope_freqs.weight": None})


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("chats.jsonl", '{"text": "words"}\n'),
        ("chats.txt", '\ufeff{"messages": [{"role": "user"}]}\r\n'),
        ("list.txt", '[\n  {\n  "text": "words"},'),
        ("ids.txt", "[1, 2, 3]\n"),
        ("TABLE.CSV", "id,text\n"),
        ("page", "<!DOCTYPE html>"),
    ],
)
def test_structured_text_is_refused(tiny, tmp_path, name, content):
    (tmp_path / name).write_text(content * 500, "utf-8")
    for role in ("text", "calibration"):
        with pytest.raises(mxlab.InputError, match="reads plain text"):
            mxlab.sweep(tiny, k="q4_0", **SMALL, **{role: tmp_path / name})


@pytest.mark.parametrize("start", ["[1] Smith wrote", "{{Infobox}}", '["Hello," she said.]', "<b>Bold</b>"])
def test_prose_that_only_starts_with_a_bracket_is_read(tiny, tmp_path, start):
    (tmp_path / "t.txt").write_text(start + "\n" + TEXT.read_text("utf-8"), "utf-8")
    assert synthetic.byte_tokenizer().decode(experiment_of(tiny, text=tmp_path / "t.txt").chunks[0]).startswith(start)
