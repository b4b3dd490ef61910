"""Decoding with a cache, chat templates, and the text that a model writes for its own calibration."""

import shutil

import numpy as np
import pytest

import mxlab
from mxlab.engine import writing
from mxlab.models import chat, decoder
from mxlab.models.decoding import Decoding
from mxlab.models.model import open_model
from tests.helpers import assert_close, experiment_of

TOKENS = np.random.default_rng(0).integers(3, 257, (2, 30))
TEMPLATE = """{{ bos_token }}{% for message in messages %}
  {% if loop.first %}<{{ message.role | tojson }}>{% endif %}
{{ message.content }}{{ eos_token }}
{% endfor %}{% if add_generation_prompt %}>{% endif %}"""


@pytest.mark.parametrize("name", ["llama", "gpt2", "gpt_oss", "gemma4", "qwen3_5"])
def test_each_token_s_logits_are_transformers(family, name):
    torch, (original, folder) = pytest.importorskip("torch"), family(name)
    decoding = Decoding(open_model(folder), 32)
    assert_close(np.stack(list(map(decoding, TOKENS.T)), 1), original(torch.tensor(TOKENS)).logits.detach())


def with_template(tiny, folder, template):
    shutil.copytree(tiny, folder)
    (folder / "chat_template.jinja").write_text(template)
    (folder / "tokenizer_config.json").write_text('{"bos_token": "^", "eos_token": "$"}')
    return open_model(folder)


def test_a_chat_template_gives_transformers_tokens(tiny, tmp_path):
    transformers, messages = pytest.importorskip("transformers"), [{"role": "user", "content": "Grüße <b>"}]
    model = with_template(tiny, tmp_path / "m", TEMPLATE)
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(model.path)
    expected = theirs.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert chat.Chat(model).prompt(messages) == expected
    assert len(writing.prompts(model, None)) > len(writing.prompts(open_model(tiny), None))


def test_a_chat_template_runs_no_code(tiny, tmp_path):
    model = with_template(tiny, tmp_path / "m", "{{ messages.__class__.__mro__ }}")
    with pytest.raises(mxlab.InputError, match=r"chat template .* unsafe"):
        chat.Chat(model).prompt([])


def test_written_text_is_seeded_and_drawn_from_the_model(tiny, monkeypatch):
    def written(seed):
        return writing.written(experiment_of(tiny).setup, 256, 4, None, seed)

    tokens = written(0)
    monkeypatch.setattr(writing, "MOST_SEQUENCES", 4)
    assert (written(0) == tokens).mean() > 0.9 and (written(1) == tokens).mean() < 0.2
    pieces, model = tokens.reshape(8, 128), open_model(tiny)
    known = np.float64(decoder.logits(model, pieces))[:, 79:-1, : model.tokenizer.get_vocab_size()]
    logs = known - np.logaddexp.reduce(known, -1, keepdims=True)
    surprise, entropy = (
        -np.take_along_axis(logs, pieces[:, 80:, None], -1).mean(),
        -(np.exp(logs) * logs).sum(-1).mean(),
    )
    assert surprise == pytest.approx(entropy, abs=0.2)
