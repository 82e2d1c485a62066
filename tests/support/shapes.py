"""Model folders with real shapes and no weights, for `--load-format dummy`."""

import itertools
import json
import string
from pathlib import Path

from tests.support import tiny

_TEXT = {
    "vocab_size": 248_320,
    "hidden_size": 2048,
    "num_hidden_layers": 40,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "max_position_embeddings": 262_144,
    "rope_parameters": {"rope_theta": 1e7},
}
_TOWER = {
    "depth": 27,
    "hidden_size": 1152,
    "num_heads": 16,
    "intermediate_size": 4304,
    "num_position_embeddings": 2304,
    "patch_size": 16,
    "temporal_patch_size": 2,
    "spatial_merge_size": 2,
}
_SHARED_OUT = ["vocab_size", "num_attention_heads", "linear_num_key_heads", "linear_num_value_heads"]
_SHARED_OUT += ["moe_intermediate_size", "shared_expert_intermediate_size"]
# "rank" has the text shapes of one of four ranks, but the whole vision tower.
SHAPES = {"whole": _TEXT, "rank": _TEXT | {name: _TEXT[name] // 4 for name in _SHARED_OUT} | {"num_key_value_heads": 1}}
SHAPES["tenth"] = SHAPES["rank"] | {"num_hidden_layers": 4}
SHAPES["27b"] = {name: value for name, value in _TEXT.items() if "expert" not in name and "moe" not in name} | {
    "hidden_size": 5120,
    "num_hidden_layers": 64,
    "num_attention_heads": 24,
    "num_key_value_heads": 4,
    "linear_num_value_heads": 48,
    "intermediate_size": 17_408,
}
SHAPES["llama-8b"] = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "dtype": "bfloat16",
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "intermediate_size": 14_336,
    "max_position_embeddings": 131_072,
}


def write_config(shape, folder, whole_vocabulary=False):
    """The tokenizer has one token for each byte or, with `whole_vocabulary`, runs of letters for the other rows."""
    words = (word for size in (2, 3, 4) for word in map("".join, itertools.product(string.ascii_letters, repeat=size)))
    spare = SHAPES[shape]["vocab_size"] - len(tiny.tokenizer()) if whole_vocabulary else 0
    tiny.tokenizer([(word[:-1], word[-1]) for word in itertools.islice(words, spare)]).save_pretrained(folder)
    config = {"model_type": "qwen3_5_moe", "architectures": ["Qwen3_5MoeForConditionalGeneration"]}
    config |= {
        "text_config": SHAPES[shape],
        "vision_config": _TOWER | {"out_hidden_size": SHAPES[shape]["hidden_size"]},
        "image_token_id": tiny.IMAGE,
    }
    config = SHAPES[shape] if "model_type" in SHAPES[shape] else config
    (Path(folder) / "config.json").write_text(json.dumps(config | {"transformers_version": "5.2.0"}))
    return str(folder)
