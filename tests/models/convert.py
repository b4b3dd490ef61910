"""Run llama.cpp's converter on small models: python convert.py SOURCE TYPE FOLDER...

Their byte vocabulary is unknown to it, so the vocabulary alone is written here.
"""

import json
import sys
from pathlib import Path

source, kind, *folders = sys.argv[1:]
sys.path[:0] = [source, f"{source}/gguf-py"]

import conversion  # noqa: E402
import convert_hf_to_gguf  # noqa: E402
import transformers  # noqa: E402


def as_saved(folder):
    """Without the special tokens that a family's own tokenizer class would add."""
    return transformers.PreTrainedTokenizerFast(tokenizer_file=str(Path(folder) / "tokenizer.json"))


for folder in map(Path, folders):
    architecture = json.loads((folder / "config.json").read_text())["architectures"][0]
    converter = conversion.get_model_class(architecture)
    if json.loads((folder / "config.json").read_text())["vocab_size"] < 1000:
        transformers.AutoTokenizer.from_pretrained = as_saved
        converter.get_vocab_base_pre = lambda self, tokenizer: "gpt-2"
        converter.set_vocab = converter._set_vocab_gpt2
    extra = ["--no-mtp"] if "Qwen3_5" in architecture else []
    sys.argv = ["convert", str(folder), "--outtype", kind, "--outfile", str(folder / f"{kind}.gguf"), *extra]
    convert_hf_to_gguf.main()
