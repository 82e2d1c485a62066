"""The configuration of Qwen3.5 and Qwen3.6, read from config.json alone: an older Transformers does not know them."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from transformers import PretrainedConfig

from vllm_graft.errors import UnsupportedError
from vllm_graft.models.settings_files import Count, Positive, Size, typed

MODEL_TYPES = {"qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"}
ARCHITECTURES = {f"Qwen3_5{kind}For{task}" for kind in ("", "Moe") for task in ("CausalLM", "ConditionalGeneration")}


@dataclass(frozen=True)
class Text:
    vocab_size: Size
    hidden_size: Size
    layer_types: list[Literal["full_attention", "linear_attention"]]
    num_attention_heads: Size
    num_key_value_heads: Size
    head_dim: Size
    linear_num_key_heads: Size
    linear_num_value_heads: Size
    linear_key_head_dim: Size
    linear_value_head_dim: Size
    max_position_embeddings: Size
    rope_theta: Positive
    linear_conv_kernel_dim: Size = 4
    partial_rotary_factor: Positive = 0.25
    mrope_section: tuple[Count, Count, Count] = (11, 11, 10)
    rms_norm_eps: Positive = 1e-6
    tie_word_embeddings: bool = False
    intermediate_size: Count = 0
    num_experts: Count = 0
    num_experts_per_tok: Count = 0
    moe_intermediate_size: Count = 0
    shared_expert_intermediate_size: Count = 0


@dataclass(frozen=True)
class Tower:
    depth: Size
    hidden_size: Size
    intermediate_size: Size
    num_heads: Size
    out_hidden_size: Size
    num_position_embeddings: Size
    patch_size: Size
    temporal_patch_size: Size
    spatial_merge_size: Size


class QwenConfig(PretrainedConfig):
    """Has `text` and `vision` for us, and at the top the few names that vLLM reads."""

    model_type = "qwen3_5"

    def to_dict(self) -> dict[str, Any]:
        return {key: value for key, value in super().to_dict().items() if key not in ("text", "vision")}


def is_qwen3_5(config: object) -> bool:
    return isinstance(config, QwenConfig)


def from_json(stored: dict[str, Any], rope_theta: float | None, rope_scaling: dict[str, Any] | None) -> QwenConfig:
    fields = {**(stored.get("text_config") or stored)}
    rope = rope_scaling or fields.get("rope_parameters") or fields.get("rope_scaling") or {}
    fields |= rope | ({"rope_theta": rope_theta} if rope_theta else {})
    fields["tie_word_embeddings"] = bool(stored.get("tie_word_embeddings") or fields.get("tie_word_embeddings"))
    if not fields.get("layer_types") and "num_hidden_layers" in fields:
        every, layers = fields.get("full_attention_interval", 4), range(1, fields["num_hidden_layers"] + 1)
        fields["layer_types"] = ["linear_attention" if layer % every else "full_attention" for layer in layers]
    fields["rope_type"] = rope.get("rope_type") or rope.get("type") or "default"
    for key, only in {"rope_type": "default", "hidden_act": "silu", "attention_bias": False}.items():
        if fields.get(key, only) != only:
            raise UnsupportedError(f"Qwen3.5 is supported only with {key} = {only!r}, not {fields[key]!r}")

    config = QwenConfig()
    config.text = text = typed(fields, Text, "config.json")
    config.vision = typed(stored["vision_config"], Tower, "config.json") if stored.get("vision_config") else None
    config.image_token_id = stored.get("image_token_id", 248056)
    config.architectures = stored.get("architectures") or ["Qwen3_5ForCausalLM"]
    config.eos_token_id = fields.get("eos_token_id") or stored.get("eos_token_id")
    config.num_hidden_layers = len(text.layer_types)
    for name in ("vocab_size", "hidden_size", "num_attention_heads", "num_key_value_heads", "max_position_embeddings"):
        setattr(config, name, getattr(text, name))
    if quantization := stored.get("quantization_config"):
        config.quantization_config = quantization
    names = [source.get(key) for source in (fields, stored) for key in ("dtype", "torch_dtype")]
    config.torch_dtype = getattr(torch, next(filter(None, names), "bfloat16"))
    return config
