"""Tiny checkpoints with random weights, written by Transformers 5."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import PIL.Image
import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.cached import FOLDER, by_transformers_5
from tests.support.draft_head import DraftHead

SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>"]
ADDED = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
END_OF_TEXT, TURN, TURN_END, IMAGE_START, IMAGE_END, IMAGE = range(256, 262)
MARKS = {"image_token_id": IMAGE, "vision_start_token_id": IMAGE_START, "vision_end_token_id": IMAGE_END}
VOCABULARY = 301  # wider than the tokenizer, and not a multiple of any number of ranks

_COMMON = {"vocab_size": VOCABULARY, "hidden_size": 64, "num_attention_heads": 4, "max_position_embeddings": 32768}
QWEN = _COMMON | {
    "num_hidden_layers": 5,
    "layer_types": ["linear_attention", "full_attention", "linear_attention", "linear_attention", "full_attention"],
    "num_key_value_heads": 2,
    "head_dim": 64,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 500.0,
        "partial_rotary_factor": 0.25,
        "mrope_section": [3, 3, 2],
    },
    "eos_token_id": END_OF_TEXT,
}
EXPERTS = {
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 32,
}
TOWER = {
    "depth": 2,
    "hidden_size": 96,
    "num_heads": 4,
    "intermediate_size": 40,
    "num_position_embeddings": 36,
    "out_hidden_size": 64,
}
PREPROCESSING = {
    "image_processor_type": "Qwen2VLImageProcessor",
    "size": {"shortest_edge": 64 * 64, "longest_edge": 4096 * 4096},
    "patch_size": 16,
    "merge_size": 2,
    "temporal_patch_size": 2,
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
}

_DECODER = _COMMON | {"num_hidden_layers": 2, "num_key_value_heads": 2, "intermediate_size": 96}
_LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
ZOO = {
    "llama": ("LlamaForCausalLM", _DECODER | {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0}}),
    "llama3": (
        "LlamaForCausalLM",
        _DECODER | {"rope_parameters": _LLAMA3 | {"rope_theta": 500.0, "original_max_position_embeddings": 64}},
    ),
    "wide": ("LlamaForCausalLM", _DECODER | {"hidden_size": 1024, "num_attention_heads": 8, "intermediate_size": 2048}),
    "mistral": ("MistralForCausalLM", _DECODER | {"sliding_window": 40}),
    "mixtral": ("MixtralForCausalLM", _DECODER | {"num_local_experts": 4}),
    "gemma2": (
        "Gemma2ForCausalLM",
        _DECODER | {"head_dim": 64, "attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 16},
    ),
    "bloom": ("BloomForCausalLM", {"vocab_size": VOCABULARY, "hidden_size": 64, "n_head": 4, "n_layer": 2}),
    "gpt2": ("GPT2LMHeadModel", {"vocab_size": VOCABULARY, "n_embd": 64, "n_head": 4, "n_layer": 2}),
    "embedder": ("MistralModel", _DECODER),
    "fuyu": (
        "FuyuForCausalLM",
        {"text_config": _COMMON | {"model_type": "persimmon", "num_hidden_layers": 2, "intermediate_size": 96}},
    ),
}


def tokenizer(merges=()):
    """One token for each byte, then the marks of Qwen's template, then one for each merge."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    pieces = dict.fromkeys([*alphabet, *SPECIAL, *ADDED, *map("".join, merges)])
    vocabulary = {piece: n for n, piece in enumerate(pieces)}
    made = transformers.Qwen3_5Tokenizer(vocabulary, list(merges), eos_token="<|im_end|>", extra_special_tokens=SPECIAL)
    made.add_tokens(ADDED)
    made.chat_template = Path(__file__).with_name("chat_template.jinja").read_text()
    return made


def _build(name):
    if name in ZOO:
        cls = getattr(transformers, ZOO[name][0])
        return cls(cls.config_class(**ZOO[name][1], bos_token_id=END_OF_TEXT, eos_token_id=END_OF_TEXT))
    if name == "dense":
        config = transformers.Qwen3_5TextConfig(**QWEN, intermediate_size=96, tie_word_embeddings=True)
        return transformers.Qwen3_5ForCausalLM(config)
    if name == "moe":
        return transformers.Qwen3_5MoeForCausalLM(transformers.Qwen3_5MoeTextConfig(**QWEN, **EXPERTS))
    config = transformers.Qwen3_5MoeConfig(text_config=QWEN | EXPERTS, vision_config=TOWER, video_token_id=300, **MARKS)
    return transformers.Qwen3_5MoeForConditionalGeneration(config)


@torch.no_grad()
def randomise(model):
    """Strong enough that every weight, position and remembered token moves the logits."""
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            weight.uniform_(-6, 0)
        elif weight.dim() == 1:
            weight.add_(torch.randn_like(weight), alpha=0.2)
        else:
            weight.normal_(0, (weight[0].numel() if "patch_embed" in name else weight.shape[-1]) ** -0.5)


@by_transformers_5
def checkpoint(name):
    """`dense` (tied), `moe` (a tensor for each expert), `vision` (as published: fused experts, MTP), or one of ZOO."""
    torch.manual_seed(0)
    model, folder = _build(name), FOLDER / name
    randomise(model)
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    if name == "moe":
        rewrite(folder, _split_experts)
    if name == "vision":
        randomise(head := DraftHead(model.config.text_config))
        rewrite(folder, lambda tensors: _fuse_experts(tensors) | head.tensors())
        (folder / "preprocessor_config.json").write_text(json.dumps(PREPROCESSING))
    return str(folder)


def rewrite(folder, change):
    tensors = change(load_file(folder / "model.safetensors"))
    save_file({key: value.clone() for key, value in tensors.items()}, folder / "model.safetensors", {"format": "pt"})


def altered(name, folder, tensors=None, config=None):
    """A copy of a checkpoint, after `tensors` and `config` have each changed their dictionary."""
    shutil.copytree(checkpoint(name), folder, dirs_exist_ok=True)
    if tensors:
        rewrite(folder, tensors)
    if config:
        (folder / "config.json").write_text(json.dumps(config(json.loads((folder / "config.json").read_text()))))
    return str(folder)


def published_fuyu(folder):
    """vLLM reads two sizes from the top of the config, where the published one has them. It takes its own runner."""
    return altered("fuyu", folder, config=lambda config: config | {"hidden_size": 64, "vocab_size": VOCABULARY})


def _split_experts(tensors):
    for key in [key for key in tensors if key.endswith("experts.gate_up_proj")]:
        base = key.removesuffix("gate_up_proj")
        for n, (gate_up, down) in enumerate(zip(tensors.pop(key), tensors.pop(base + "down_proj"))):
            parts = dict(zip(("gate", "up", "down"), (*gate_up.chunk(2), down)))
            tensors |= {f"{base}{n}.{part}_proj.weight": weight for part, weight in parts.items()}
    return tensors


def _fuse_experts(tensors):
    for base in [match[1] for key in tensors if (match := re.fullmatch(r"(.*experts\.)0\.up_proj\.weight", key))]:
        gate, up, down = (
            torch.stack([tensors.pop(f"{base}{n}.{part}_proj.weight") for n in range(EXPERTS["num_experts"])])
            for part in ("gate", "up", "down")
        )
        tensors |= {base + "gate_up_proj": torch.cat([gate, up], 1), base + "down_proj": down}
    return tensors


def picture(width, height, seed):
    return PIL.Image.fromarray(np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8))


def words(count, seed):
    return np.random.default_rng(seed).integers(256, size=count).tolist()
