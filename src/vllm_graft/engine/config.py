"""Settles the engine's configuration: our defaults, the device's rules, and the refusal of what cannot run."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from vllm import envs
from vllm.config import MultiModalConfig
from vllm.logger import init_logger
from vllm.model_executor.models import ModelRegistry

from vllm_graft import devices, settings
from vllm_graft.engine.compat import has_compiled_kernels
from vllm_graft.errors import UnsupportedError
from vllm_graft.models.images import MOST_IMAGES, ImageRules
from vllm_graft.models.qwen_config import is_qwen3_5

logger = init_logger("vllm.graft")

_CHUNK = {"cpu": 2048}
_GPU_CHUNK = 8192


def takes_own_engine(model_config: Any) -> bool:
    """vLLM's own scheduler and runner keep its embedding and multimodal models."""
    return is_qwen3_5(model_config.hf_config) or not (model_config.embedding_mode or model_config.is_multimodal_model)


def add_flags(original: Callable[[Any], Any], parser: Any) -> Any:
    original(parser).add_argument(
        "--no-enable-prefix-caching",
        dest="enable_prefix_caching",
        action="store_false",
        help="Compute every prompt from its start.",
    )
    parser.set_defaults(enable_prefix_caching=None)
    return parser


def create_engine_config(original: Callable[[Any], Any], given: Any) -> Any:
    args = copy.copy(given)
    _refuse_options(args)
    device = devices.detect() if args.device == "auto" else devices.describe(args.device)
    model = args.create_model_config()
    args.device, args.create_model_config = device.torch_type, lambda: model
    _refuse_model(model)
    _choose_dtype(args.dtype, model, device)
    if envs.VLLM_ATTENTION_BACKEND:
        logger.warning("VLLM_ATTENTION_BACKEND=%s is ignored: vllm-graft's serves", envs.VLLM_ATTENTION_BACKEND)

    model.use_async_output_proc = False
    reuse, args.enable_prefix_caching = args.enable_prefix_caching, False
    if not takes_own_engine(model):
        if reuse:
            logger.warning("Prefix caching is off: vLLM's own scheduler, which serves this model, is not safe with it")
        model.enforce_eager = True
        return original(args)

    graphs = settings.graphs()  # with several ranks, a graph would hold collectives, which nobody has tried here
    model.enforce_eager = args.enforce_eager or not (
        device.graphs and args.tensor_parallel_size == 1 if graphs is None else graphs
    )
    if args.enable_chunked_prefill is not False:
        args.enable_chunked_prefill = True
        args.max_num_batched_tokens = args.max_num_batched_tokens or _CHUNK.get(device.torch_type, _GPU_CHUNK)
    args.max_num_seqs = min(args.max_num_seqs, args.max_num_batched_tokens or args.max_num_seqs)
    config = original(args)
    config.cache_config.enable_prefix_caching = reuse is not False
    config.cache_config.state_slots = settings.state_slots()  # here, since Ray's ranks have their own environment
    if ImageRules.of(model):
        model.multimodal_config = MultiModalConfig(
            {"image": MOST_IMAGES, "video": 0} | (given.limit_mm_per_prompt or {})
        )
    return config


def _refuse_options(args: Any) -> None:
    asked = {
        "--enable-lora": args.enable_lora,
        "--enable-prompt-adapter": args.enable_prompt_adapter,
        "--speculative-model": args.speculative_model,
        "--num-scheduler-steps": args.num_scheduler_steps > 1,
        "--pipeline-parallel-size": args.pipeline_parallel_size > 1,
        "--kv-cache-dtype": args.kv_cache_dtype != "auto",
        "--cpu-offload-gb": args.cpu_offload_gb,
        "--otlp-traces-endpoint": args.otlp_traces_endpoint,
        "VLLM_USE_RAY_SPMD_WORKER": envs.VLLM_USE_RAY_SPMD_WORKER,
    }
    if names := [name for name, value in asked.items() if value]:
        raise UnsupportedError(f"vllm-graft does not support {', '.join(names)}")


def verify_quantization(original: Callable[[Any], None], model: Any) -> None:
    """Before vLLM's own check, which already needs the kernels."""
    stored = model._parse_quant_hf_config()
    method = model.quantization or (stored and stored.get("quant_method", "unknown"))
    if method and (is_qwen3_5(model.hf_config) or not has_compiled_kernels(devices.detect())):
        raise UnsupportedError(f"there are no kernels here for this model's {method} quantization; use 16-bit weights")
    original(model)


def _refuse_model(model: Any) -> None:
    name = "/".join(model.hf_config.architectures)
    if model.is_encoder_decoder_model or model.hf_config.model_type == "mllama":
        raise UnsupportedError(f"{name} needs cross-attention, which vllm-graft does not have")
    if model.hf_config.model_type in ("chatglm", "molmo") and not model.trust_remote_code:
        raise UnsupportedError(f"vLLM's {name} always runs the checkpoint's own code, so it needs --trust-remote-code")
    if model.has_inner_state:
        raise UnsupportedError(f"{name} needs vLLM's Mamba kernels, which vllm-graft does not have")
    if not (model.embedding_mode or ModelRegistry.is_text_generation_model(model.hf_config.architectures)):
        raise UnsupportedError(f"{name} cannot generate text by itself")


def _choose_dtype(asked: object, model: Any, device: devices.Device) -> None:
    if asked != "auto":
        if model.dtype == torch.bfloat16 and not device.bfloat16:
            logger.warning("bfloat16 is very slow on the %s; consider --dtype half", device.name)
    elif model.dtype == torch.float16 or (model.dtype == torch.bfloat16 and not device.bfloat16):
        model.dtype = torch.float32 if device.torch_type == "cpu" else torch.float16  # few CPUs compute in float16
