"""Start-up logs what does not apply here, and a mistake in a flag ends in tracebacks from several processes.

vLLM reports on parts that ours replace, and treats every exception alike. Goes with this version of vLLM.
"""

from vllm_graft.patching import Around

EDITS = [
    Around("logger.py", "_configure_vllm_root_logger", "vllm_graft.engine.logs:configure"),
    Around("engine/multiprocessing/engine.py", "run_mp_engine", "vllm_graft.engine.logs:plainly"),
    Around("entrypoints/openai/cli_args.py", "validate_parsed_serve_args", "vllm_graft.engine.logs:plainly"),
]
