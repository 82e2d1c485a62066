"""Settles the engine's configuration for runner v2, and refuses what it would ignore or cannot do."""

import os
from collections.abc import Callable
from typing import Any

from vllm.config import CompilationMode, CUDAGraphMode
from vllm.logger import init_logger
from vllm_ascend import utils as plugin

from vllm_graft.ascend.switch import with_runner_v2
from vllm_graft.errors import UnsupportedError

logger = init_logger("vllm.graft")

_BLOCK_SIZE = 128  # the one that Ascend's attention takes
_WORKER = "vllm_ascend.worker.worker_v1.NPUWorker"
_PLUGIN_OPTIONS = {"ascend_compilation_config", "enable_cpu_binding", "refresh"}  # those that need nothing of a runner
_OTHER_RUNNERS_VARIABLES = [
    "DYNAMIC_EPLB",
    "VLLM_ASCEND_ENABLE_CONTEXT_PARALLEL",
    "VLLM_ASCEND_ENABLE_FLASHCOMM",
    "VLLM_ASCEND_ENABLE_FLASHCOMM1",
    "VLLM_ASCEND_ENABLE_PREFETCH_MLP",
    "VLLM_ASCEND_FLASHCOMM2_PARALLEL_SIZE",
    "VLLM_ASCEND_MODEL_EXECUTE_TIME_OBSERVE",
    "VLLM_COMPUTE_NANS_IN_LOGITS",
]


@with_runner_v2
def settle(original: Callable[[Any, Any], None], platform: Any, config: Any) -> None:
    if config.model_config is None:  # vLLM's stand-in for a configuration, outside an engine
        return original(platform, config)
    if refused := [name for name, asked in (_of_model(config) | _of_flags(config)).items() if asked]:
        raise UnsupportedError(
            f"model runner v2 on Ascend does not support {'; '.join(refused)}. "
            "Unset VLLM_USE_V2_MODEL_RUNNER for the plugin's own runner"
        )
    if not config.model_config.enforce_eager:
        logger.info("Model runner v2 captures no graphs on Ascend, so --enforce-eager is on")
    config.model_config.enforce_eager = True
    config.compilation_config.mode = CompilationMode.NONE
    config.compilation_config.cudagraph_mode = CUDAGraphMode.NONE
    if config.structured_outputs_config.backend == "auto":
        # `auto` checks each request with whichever backend takes it, but compiles all with the first one's, and an
        # error there ends the engine.
        logger.info("Output formats are enforced by llguidance")
        config.structured_outputs_config.backend = "guidance"
    return original(platform, config)


def _of_model(config: Any) -> dict[str, object]:
    model = config.model_config
    window, text = model.get_sliding_window(), model.hf_text_config
    chip = plugin.get_ascend_device_type().name
    return {
        f"the chip {chip.lstrip('_')}": chip not in ("_910B", "_910_93"),
        "pooling models": model.runner_type == "pooling",
        "multimodal models": model.is_multimodal_model,
        "encoder-decoder models": model.is_encoder_decoder,
        "mixture-of-experts models": model.get_num_experts(),
        "models with latent attention (MLA)": model.use_mla,
        "models with Mamba or linear-attention layers": model.is_hybrid or model.is_attention_free,
        "models whose layers share a KV cache": getattr(text, "num_kv_shared_layers", 0),
        # The plugin's attention takes these two and never applies them.
        "models with ALiBi": model.uses_alibi,
        "models with capped attention scores": getattr(text, "attn_logit_softcapping", None),
        "quantized weights": model.quantization,
        # The runner frees blocks behind the window, and the plugin's prefill still reads them.
        f"a --max-model-len beyond the sliding window of {window}": window and window < model.max_model_len,
    }


def _of_flags(config: Any) -> dict[str, object]:
    model, cache, parallel = config.model_config, config.cache_config, config.parallel_config
    executor, options = parallel.distributed_executor_backend, set(config.additional_config or ()) - _PLUGIN_OPTIONS
    return {
        "speculative decoding": config.speculative_config,
        "LoRA": config.lora_config,
        "pipeline parallelism": parallel.pipeline_parallel_size > 1,
        "data parallelism": parallel.data_parallel_size > 1,
        "context parallelism": parallel.decode_context_parallel_size > 1,
        "sequence parallelism": config.compilation_config.pass_config.enable_sp,
        "--nnodes": parallel.nnodes > 1,
        f"--distributed-executor-backend {executor}": executor not in (None, "uni", "mp"),
        "--worker-cls": parallel.worker_cls not in ("auto", _WORKER),
        "--enable-dbo": parallel.enable_dbo,
        "--kv-transfer-config": config.kv_transfer_config,
        "--ec-transfer-config": config.ec_transfer_config,
        "--kv-offloading-size": cache.kv_offloading_size,
        "--kv-cache-dtype": cache.cache_dtype != "auto",
        "--kv-cache-memory-bytes": cache.kv_cache_memory_bytes,
        "--cpu-offload-gb": cache.cpu_offload_gb,
        f"a --block-size other than {_BLOCK_SIZE}": cache.block_size not in (None, _BLOCK_SIZE),
        "--enable-prompt-embeds": model.enable_prompt_embeds,
        "--enable-sleep-mode": model.enable_sleep_mode,
        "--logits-processors": model.logits_processors,
        f"--logprobs-mode {model.logprobs_mode}": model.logprobs_mode != "raw_logprobs",
        f"{', '.join(sorted(options))} in --additional-config": options,
    } | {name: os.environ.get(name, "").lower() not in ("", "0", "false") for name in _OTHER_RUNNERS_VARIABLES}
