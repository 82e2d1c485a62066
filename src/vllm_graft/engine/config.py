"""Settles the engine's configuration: our defaults, the device's rules, and the refusal of what cannot run."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from vllm import envs
from vllm.config import MultiModalConfig
from vllm.model_executor.models import ModelRegistry

from vllm_graft import devices, settings
from vllm_graft.engine.compat import has_compiled_kernels
from vllm_graft.engine.drafter import MOST_DRAFTS
from vllm_graft.errors import UnsupportedError
from vllm_graft.models import settings_files
from vllm_graft.models.images import MOST_IMAGES, ImageRules
from vllm_graft.models.qwen_config import is_qwen3_5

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
    with settings_files.reading(args.model):
        model = args.create_model_config()
    args.device, args.create_model_config = device.torch_type, lambda: model
    _refuse_model(model, device)
    most_drafts, draft_head = _take_drafts(args, model, device)
    # Several processes build a configuration, so the first rank logs these.
    model.changes = [change for rule in _RULES if (change := rule(args, model, device))]

    model.use_async_output_proc = False
    reuse, args.enable_prefix_caching = args.enable_prefix_caching, False
    if not takes_own_engine(model):
        model.changes += [
            "Prefix caching is off: vLLM's scheduler, which serves this model, is not safe with it"
        ] * bool(reuse)
        return original(args)

    if args.enable_chunked_prefill is not False:
        args.enable_chunked_prefill = True
        args.max_num_batched_tokens = args.max_num_batched_tokens or _CHUNK.get(device.torch_type, _GPU_CHUNK)
    args.max_num_seqs = min(args.max_num_seqs, args.max_num_batched_tokens or args.max_num_seqs)
    config = original(args)
    config.cache_config.enable_prefix_caching = reuse is not False
    config.cache_config.state_slots = settings.state_slots()  # here, since Ray's ranks have their own environment
    config.scheduler_config.most_drafts, config.scheduler_config.draft_head = most_drafts, draft_head
    if ImageRules.of(model):
        model.multimodal_config = MultiModalConfig(
            {"image": MOST_IMAGES, "video": 0} | (given.limit_mm_per_prompt or {})
        )
    return config


def _refuse_options(args: Any) -> None:
    for name in ("tensor_parallel_size", "max_num_seqs", "max_model_len", "max_num_batched_tokens"):
        if (value := getattr(args, name)) is not None and value < 1:
            raise UnsupportedError(f"--{name.replace('_', '-')} must be 1 or more, not {value}")
    asked = {
        "--enable-lora": args.enable_lora,
        "--enable-prompt-adapter": args.enable_prompt_adapter,
        "a --speculative-model other than [ngram]": args.speculative_model not in (None, "[ngram]"),
        "--num-scheduler-steps": args.num_scheduler_steps > 1,
        "--pipeline-parallel-size": args.pipeline_parallel_size > 1,
        "--kv-cache-dtype": args.kv_cache_dtype != "auto",
        "--cpu-offload-gb": args.cpu_offload_gb,
        "--otlp-traces-endpoint": args.otlp_traces_endpoint,
        "VLLM_USE_RAY_SPMD_WORKER": envs.VLLM_USE_RAY_SPMD_WORKER,
    }
    if names := [name for name, value in asked.items() if value]:
        raise UnsupportedError(f"vllm-graft does not support {', '.join(names)}")


def _take_drafts(args: Any, model: Any, device: devices.Device) -> tuple[int, bool]:
    """The most drafts a step, and whether the draft head makes any. vLLM is not to see these flags."""
    most, only_copies = args.num_speculative_tokens, args.speculative_model
    args.num_speculative_tokens = args.speculative_model = None
    if most is not None and not 0 <= most <= MOST_DRAFTS:
        raise UnsupportedError(f"--num-speculative-tokens must be from 0 to {MOST_DRAFTS}, not {most}")
    if (most or only_copies) and not takes_own_engine(model):
        raise UnsupportedError("this model runs on vLLM's own runner, which has no speculative decoding here")
    if device.draft_cost is None:
        if most or only_copies:
            raise UnsupportedError(f"speculative decoding is not supported on the {device.name}")
        most = 0
    return MOST_DRAFTS if most is None else most, most != 0 and not only_copies


def verify_quantization(original: Callable[[Any], None], model: Any) -> None:
    """Before vLLM's own check, which already needs the kernels."""
    stored = model._parse_quant_hf_config()
    method = model.quantization or (stored and stored.get("quant_method", "unknown"))
    if method and (is_qwen3_5(model.hf_config) or not has_compiled_kernels(devices.detect())):
        raise UnsupportedError(f"there are no kernels here for this model's {method} quantization; use 16-bit weights")
    original(model)


def _refuse_model(model: Any, device: devices.Device) -> None:
    name = "/".join(model.hf_config.architectures)
    if model.is_encoder_decoder_model or model.hf_config.model_type == "mllama":
        raise UnsupportedError(f"{name} needs cross-attention, which vllm-graft does not have")
    if model.hf_config.model_type in ("chatglm", "molmo") and not model.trust_remote_code:
        raise UnsupportedError(f"vLLM's {name} always runs the checkpoint's own code, so it needs --trust-remote-code")
    if device.torch_type == "xpu" and not takes_own_engine(model):
        raise UnsupportedError(f"{name} needs vLLM's own runner, which does not run on an XPU")
    if model.has_inner_state:
        raise UnsupportedError(f"{name} needs vLLM's Mamba kernels, which vllm-graft does not have")
    if not (model.embedding_mode or ModelRegistry.is_text_generation_model(model.hf_config.architectures)):
        raise UnsupportedError(f"{name} cannot generate text by itself")


def _dtype(args: Any, model: Any, device: devices.Device) -> str | None:
    unsound = model.dtype == torch.bfloat16 and not device.bfloat16
    if args.dtype == "auto" and (unsound or model.dtype == torch.float16):
        model.dtype = torch.float32 if device.torch_type == "cpu" else torch.float16  # few CPUs compute in float16
    if not unsound:
        return None
    choice = f"{model.dtype} serves; --dtype bfloat16 keeps it" if args.dtype == "auto" else "consider --dtype half"
    return f"bfloat16 is slow or unsound on the {device.name}: {choice}"


def _graphs(args: Any, model: Any, device: devices.Device) -> str | None:
    # With several ranks, a graph would hold collectives, which nobody has tried here.
    wanted = device.graphs and args.tensor_parallel_size == 1 if settings.graphs() is None else settings.graphs()
    model.enforce_eager = args.enforce_eager or not (wanted and device.graphs is not None and takes_own_engine(model))
    return (
        f"Eager mode: there are no graphs on the {device.name}"
        if device.graphs is None and not args.enforce_eager
        else None
    )


def _drafts(_args: Any, _model: Any, device: devices.Device) -> str | None:
    return f"Speculative decoding is off on the {device.name}" if device.draft_cost is None else None


def _executor(args: Any, _model: Any, device: devices.Device) -> str | None:
    if args.tensor_parallel_size == 1 or device.executor in (None, args.distributed_executor_backend):
        return None
    args.distributed_executor_backend = device.executor
    return f"Several ranks on the {device.name} run under {device.executor}, with {device.collectives}"


def _attention(_args: Any, _model: Any, _device: devices.Device) -> str | None:
    return (asked := envs.VLLM_ATTENTION_BACKEND) and f"VLLM_ATTENTION_BACKEND={asked} is ignored: vllm-graft's serves"


_RULES = [_dtype, _graphs, _drafts, _executor, _attention]  # each returns what it changed
