"""Prefix caching is off unless asked for, and what cannot run here fails late, inside a kernel.

vLLM's defaults and checks describe its own engine and its compiled part. Goes with `own_engine`.
"""

from vllm_graft.patching import Around, Replace

EDITS = [
    Around("config.py", "ModelConfig._verify_quantization", "vllm_graft.engine.config:verify_quantization"),
    Around("engine/arg_utils.py", "EngineArgs.create_engine_config", "vllm_graft.engine.config:create_engine_config"),
    Around("engine/arg_utils.py", "EngineArgs.add_cli_args", "vllm_graft.engine.config:add_flags"),
    Replace(
        "engine/arg_utils.py", "EngineArgs", "enable_prefix_caching:", "enable_prefix_caching: Optional[bool] = None"
    ),
]
