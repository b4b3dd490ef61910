"""A small Llama in whose first MLP six channels reach about 600 on BOS alone, while the rest have RMS 0.013."""

import numpy as np
from tokenizers.processors import TemplateProcessing

import mxlab
from mxlab.checkpoints import safetensors_files
from mxlab.models import synthetic

BOS, PEAK, RMS = 400, 600, 0.013
CHANNELS = [5, 70, 133, 200, 330, 460]


def hidden(folder):
    return mxlab.capture(folder, context=64, layers=0, tensors="mlp.hidden", quiet=True)["layers.0.mlp.hidden"][0]


def write_checkpoint(folder, seed=0, peak=PEAK):
    synthetic.write_checkpoint(folder, seed, intermediate_size=512, tie_word_embeddings=False)
    tokenizer = synthetic.byte_tokenizer()
    tokenizer.post_processor = TemplateProcessing("B $A", special_tokens=[("B", BOS)])
    tokenizer.save(str(folder / "tokenizer.json"))
    (file,) = folder.glob("*.safetensors")
    tensors = {name: np.float32(own.read()) for name, own in safetensors_files.open_file(file).items()}
    table, mixer = tensors["model.embed_tokens.weight"], tensors["model.layers.0.self_attn.o_proj.weight"]
    gate, up, down = (tensors[f"model.layers.0.mlp.{part}_proj.weight"] for part in ("gate", "up", "down"))
    # BOS alone has the residual stream's first channel, and the six read that.
    table[:, 0] = mixer[0] = 0
    table[BOS, 0] = 10
    gate[CHANNELS, 0] = up[CHANNELS, 0] = 1
    safetensors_files.write_file(file, tensors, {})
    before = hidden(folder)
    shrink = RMS / before[1:].std()
    up *= shrink
    down /= shrink
    gate[CHANNELS, 0] *= 10
    up[CHANNELS, 0] *= peak / (10 * shrink * before[0, CHANNELS])
    safetensors_files.write_file(file, tensors, {})
    return folder
