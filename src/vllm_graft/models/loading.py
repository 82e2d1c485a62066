"""Builds the model that a configuration names, on one rank."""

from typing import Any

import torch
from vllm.config import LoadFormat
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.model_loader.loader import DefaultModelLoader

from vllm_graft.errors import UnsupportedError
from vllm_graft.kernels.ops import Ops
from vllm_graft.models import qwen_vision, settings_files, zoo_ops
from vllm_graft.models.checkpoint import Checkpoint, RandomCheckpoint
from vllm_graft.models.images import ImageRules
from vllm_graft.models.interface import Model
from vllm_graft.models.qwen import Qwen
from vllm_graft.models.qwen_config import is_qwen3_5
from vllm_graft.models.zoo import ZooModel


def load_model(configs: dict[str, Any], device: torch.device, ops: Ops) -> Model:
    model = configs["model_config"]
    parallel = configs["parallel_config"]
    block_size = configs["cache_config"].block_size
    if not is_qwen3_5(model.hf_config):
        names = [f"{name}_config" for name in ("model", "load", "device", "parallel", "scheduler", "lora", "cache")]
        with settings_files.reading(model.model):
            module = get_model(**{name: configs[name] for name in names})
        zoo_ops.install(module, ops)
        return ZooModel(module, block_size)

    place = device, model.dtype, parallel.rank, parallel.world_size
    if configs["load_config"].load_format == LoadFormat.DUMMY:
        weights: Checkpoint = RandomCheckpoint([], *place)
    else:
        loader = DefaultModelLoader(configs["load_config"])
        _, files, are_safetensors = loader._prepare_weights(model.model, model.revision, fall_back_to_pt=False)
        if not are_safetensors:
            raise UnsupportedError("Qwen3.5 loads from safetensors only")
        weights = Checkpoint(files, *place)
    vision = None
    if (rules := ImageRules.of(model)) and weights.has(qwen_vision.PREFIX):
        vision = qwen_vision.QwenVision(weights, model.hf_config.vision, rules)
    return Qwen(weights, model.hf_config.text, block_size, vision, ops, configs["scheduler_config"].draft_head)
