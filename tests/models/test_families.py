"""Each family against transformers."""

import numpy as np
import pytest

import mxlab
from mxlab.engine.quantized import QuantizedBlock
from mxlab.models import decoder
from mxlab.models.model import open_model
from mxlab.options import RunOptions
from mxlab.tasks.experiment import Experiment
from tests.helpers import assert_close, edited
from tests.models import families

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
TOKENS = np.random.default_rng(0).integers(3, 257, (2, 150))


def their_logits(model):
    with torch.no_grad():
        return model(input_ids=torch.tensor(TOKENS)).logits.numpy()


@pytest.mark.parametrize("name", families.MODELS)
def test_logits(family, name):
    model, folder = family(name)
    assert_close(decoder.logits(open_model(folder), TOKENS), their_logits(model))


class QuantizingCache(transformers.DynamicCache):
    """Rounds what attention reads, after RoPE."""

    def update(self, keys, values, *arguments, **options):
        rounded = (torch.tensor(np.array(mxlab.fake_quantize(x.numpy(), "q4_0"))) for x in (keys, values))
        return super().update(*rounded, *arguments, **options)


@pytest.mark.parametrize("name", families.MODELS)
def test_each_layer_with_a_quantized_cache(family, name):
    model, folder = family(name)
    layers, seen = getattr(model.base_model, "layers", None) or model.base_model.h, []
    hooks = [
        layer.register_forward_hook(
            lambda _, inputs, output: seen.append((inputs[0].numpy().copy(), output.numpy().copy()))
        )
        for layer in layers
    ]
    with torch.no_grad():
        model(input_ids=torch.tensor(TOKENS), cache=QuantizingCache(config=model.config), use_cache=True)
    for hook in hooks:
        hook.remove()
    experiment = Experiment(RunOptions(model=str(folder)), with_text=False)
    configuration, state = experiment.uniform({"k": "q4_0", "v": "q4_0"}), decoder.embed(experiment.model, TOKENS)
    for index, (before, after) in enumerate(seen):
        state = state._replace(hidden=before)
        plain = decoder.Block(experiment.model, index)(state).hidden
        state = QuantizedBlock(experiment.quantizers, configuration, index, 0)(state)
        # A rounding that flips moves a few tokens, so judge by the typical one.
        gaps = [np.median(np.abs(own - after).max(-1)) / np.abs(after).max() for own in (state.hidden, plain)]
        assert gaps[0] < 1e-5
        assert gaps[1] > 1e-3 or not experiment.architecture.layers[index].cache


VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


@pytest.mark.parametrize(
    ("name", "kind", "vision"),
    [
        ("gemma3", "gemma3", VISION | {"image_size": 32, "patch_size": 2}),
        ("gemma4", "gemma4", VISION | {"num_key_value_heads": 2, "head_dim": 16}),
        (
            "qwen3_5",
            "qwen3_5",
            {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64},
        ),
    ],
)
def test_the_text_model_inside_a_multimodal_checkpoint(tmp_path, name, kind, vision):
    config = transformers.AutoConfig.for_model(
        kind, text_config=families.BASE | families.MODELS[name][1], vision_config=vision
    )
    model = families.randomise(
        transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager")
    )
    assert_close(decoder.logits(open_model(families.save(model, tmp_path)), TOKENS), their_logits(model))


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        (
            "llama",
            {
                "rope_theta": 5e5,
                "rope_scaling": {
                    k: v for k, v in families.MODELS["llama"][1]["rope_parameters"].items() if k != "rope_theta"
                },
            },
        ),
        (
            "qwen2",
            {
                "rope_theta": 1.5e5,
                "rope_scaling": {"type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64},
            },
        ),
        (
            "gemma3",
            {
                "rope_theta": 1e6,
                "rope_local_base_freq": 1e4,
                "rope_scaling": {"rope_type": "linear", "factor": 8.0},
                "sliding_window_pattern": 6,
            },
        ),
    ],
)
def test_the_field_names_of_older_published_configurations(family, tmp_path, name, fields):
    model, folder = family(name)
    older = edited(folder, tmp_path, ("rope_parameters", "layer_types"), **fields)
    assert_close(decoder.logits(open_model(older), TOKENS), their_logits(model))


def test_shards_in_bfloat16(family, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(family("llama")[1], dtype=torch.bfloat16)
    model.save_pretrained(tmp_path, max_shard_size="40KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    exact = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    assert_close(decoder.logits(open_model(tmp_path), TOKENS), their_logits(exact))


@pytest.mark.real
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M", "openai-community/gpt2"])
def test_pretrained_logits(name):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    assert_close(decoder.logits(open_model(name), TOKENS), their_logits(model))
