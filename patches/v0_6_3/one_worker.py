"""A CPU gets an executor and a worker of its own, which need compiled ops; a GPU gets vLLM's runner.

Every device takes the GPU executors and our worker instead. Goes when vLLM lets a plugin name its worker.
"""

from vllm_graft.patching import Around

EDITS = [
    Around("engine/llm_engine.py", "LLMEngine._get_executor_cls", "vllm_graft.engine.executors:executor_class"),
    Around(
        "engine/async_llm_engine.py", "AsyncLLMEngine._get_executor_cls", "vllm_graft.engine.executors:executor_class"
    ),
    Around(
        "executor/gpu_executor.py",
        "GPUExecutor._get_worker_module_and_class",
        "vllm_graft.engine.executors:worker_class",
    ),
    Around(
        "executor/multiproc_gpu_executor.py",
        "MultiprocessingGPUExecutor._check_executor_parameters",
        "vllm_graft.engine.executors:prepare_processes",
    ),
]
