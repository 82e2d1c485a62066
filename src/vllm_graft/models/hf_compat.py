"""Makes Transformers 4.51 to 5.x, and the files that either saves, look as vLLM 0.6.3 expects."""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import PretrainedConfig
from transformers.models.auto.tokenization_auto import get_tokenizer_config

from vllm_graft.errors import GraftError
from vllm_graft.models import qwen_config, settings_files

_IS_V4 = transformers.__version__.startswith("4.")
warnings.filterwarnings("ignore", "`rope_scaling` is deprecated")


def get_config(
    original: Callable[..., Any],
    model: str,
    trust_remote_code: bool,
    revision: str | None = None,
    code_revision: str | None = None,
    rope_scaling: dict[str, Any] | None = None,
    rope_theta: float | None = None,
    *others: Any,
    **options: Any,
) -> Any:
    stored = _stored_config(model, revision)
    if stored.get("model_type") in qwen_config.MODEL_TYPES:
        return qwen_config.from_json(stored, rope_theta, rope_scaling)

    config = original(model, trust_remote_code, revision, code_revision, None, None, *others, **options)
    for part in filter(None, [config, getattr(config, "text_config", None)]):
        _restore_v4_names(part)
    config.update({key: value for key, value in [("rope_scaling", rope_scaling), ("rope_theta", rope_theta)] if value})
    return config


def _stored_config(model: str, revision: str | None) -> dict[str, Any]:
    """Empty for the other formats that vLLM knows."""
    path = Path(model)
    if path.is_file() or ((path / "params.json").exists() and not (path / "config.json").exists()):
        return {}
    if path.is_dir() and not (path / "config.json").exists():
        raise GraftError(f"{model} has no config.json; give the folder that holds it and the weights")
    if not path.exists() and (model.startswith((".", "/", "~")) or model.count("/") > 1):
        raise GraftError(f"there is no folder {model}; give a model's folder, or its name on Hugging Face")
    try:
        return PretrainedConfig.get_config_dict(model, revision=revision)[0]
    except OSError as error:
        if path.exists():
            raise
        cause = str(error).partition("\n")[0]
        raise GraftError(
            f"{model} is no folder here, and cannot be downloaded; give a model's folder. {cause}"
        ) from error


def _restore_v4_names(config: Any) -> None:
    """Version 5 moved `rope_theta` into `rope_parameters`. Not finding it, vLLM's models would silently take 10000."""
    if isinstance(rope := getattr(config, "rope_parameters", None), dict):
        rope = dict(rope)
        for name in {"rope_theta", "partial_rotary_factor"} & set(rope):
            value = rope.pop(name)
            setattr(config, name, value and float(value))
        if "mrope_section" in rope:
            rope["type"] = rope["rope_type"] = "mrope"
        config.rope_scaling = None if rope.get("rope_type", "default") == "default" else rope
    if _IS_V4 and isinstance(dtype := getattr(config, "dtype", None), str):
        config.torch_dtype = getattr(torch, dtype)
    dropped = {"hidden_act": getattr(config, "hidden_activation", None), "pad_token_id": None}
    config.update({name: value for name, value in dropped.items() if not hasattr(config, name)})
    if getattr(config, "head_dim", 0) is None:
        config.head_dim = config.hidden_size // config.num_attention_heads


def generation_config(model_config: Any) -> dict[str, Any]:
    from vllm.engine.llm_engine import _load_generation_config_dict

    with settings_files.reading(model_config.model):
        return _load_generation_config_dict(model_config)


def inspect_model(original: Callable[..., Any], registry: Any, architectures: str | list[str]) -> Any:
    """To vLLM, Qwen3.5 is a plain text model: its state, images and loading are ours to handle."""
    from vllm.model_executor.models.registry import _ModelInfo

    if qwen_config.ARCHITECTURES.isdisjoint([architectures] if isinstance(architectures, str) else architectures):
        return original(registry, architectures)
    others = ["is_embedding_model", "supports_multimodal", "supports_pp", "has_inner_state", "is_attention_free"]
    return _ModelInfo(is_text_generation_model=True, **dict.fromkeys(others, False))


class AutoTokenizer:
    @staticmethod
    def from_pretrained(name: str, *args: Any, **options: Any) -> Any:
        with settings_files.reading(name):
            return AutoTokenizer._load(name, *args, **options)

    @staticmethod
    def _load(name: str, *args: Any, **options: Any) -> Any:
        loader = transformers.AutoTokenizer
        if _IS_V4 and "gguf_file" not in options:
            stored = get_tokenizer_config(name, revision=options.get("revision"))
            if isinstance(extra := stored.get("extra_special_tokens"), list):
                options |= {"extra_special_tokens": {}, "additional_special_tokens": extra}
            if "auto_map" not in stored and not hasattr(transformers, stored.get("tokenizer_class", "AutoTokenizer")):
                loader = transformers.PreTrainedTokenizerFast  # tokenizer.json says it all
        tokenizer = loader.from_pretrained(name, *args, **options)
        if len(tokenizer) <= len(tokenizer.all_special_tokens) + 1:  # what version 5 makes of no files at all
            raise GraftError(f"{name} has no tokenizer files; add them, or give --tokenizer")
        tokenizer.encode("a")  # some settings are first read here, and would fail every request
        if not _IS_V4:
            tokenizer.all_special_tokens_extended = tokenizer.all_special_tokens
        return tokenizer
