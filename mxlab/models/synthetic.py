"""A Llama checkpoint of any shape with random weights, for checks and benchmarks that have no network."""

import json
import math
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import tokenizers
from tokenizers import pre_tokenizers

from mxlab.checkpoints import safetensors_files
from mxlab.models import families
from mxlab.models.architecture import HEAD

SMALL = {
    "model_type": "llama",
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "vocab_size": 512,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
}
# A larger tensor repeats its values, at a period that no row length shares.
FRESH_VALUES = 2**21 - 9
SHARD_BYTES = 2**30


def byte_tokenizer() -> tokenizers.Tokenizer:
    """One token for each byte, and one for " t", since llama.cpp wants a merge."""
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "Ġt"]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({token: i for i, token in enumerate(tokens)}, [("Ġ", "t")]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    return tokenizer


def write_checkpoint(folder: Path, seed: int = 0, **settings: Any) -> Path:
    """`settings` are config.json's, over those of SMALL."""
    config, random = SMALL | settings, np.random.default_rng(seed)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config), "utf-8")
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    shapes, shard, files = families.from_config(config).tensors(), dict[str, np.ndarray](), dict[str, str]()
    for number, (name, shape) in enumerate(shapes.items(), 1):
        values: np.ndarray = np.resize(random.standard_normal(min(math.prod(shape), FRESH_VALUES), np.float32), shape)
        values = values * np.float32(shape[1] ** -0.5) if len(shape) == 2 else 1 + values / 4
        shard[name if name == HEAD else f"model.{name}"] = values.astype(ml_dtypes.bfloat16)
        if number == len(shapes) or sum(array.nbytes for array in shard.values()) > SHARD_BYTES:
            file = f"model-{number}.safetensors"
            safetensors_files.write_file(folder / file, shard, {"format": "pt"})
            files, shard = files | dict.fromkeys(shard, file), {}
    (folder / safetensors_files.INDEX).write_text(json.dumps({"metadata": {}, "weight_map": files}), "utf-8")
    return folder
