"""The worker's choice of runner."""

from typing import Any

from vllm_graft.ascend.switch import with_runner_v2


@with_runner_v2
def init_device(_original: object, worker: Any) -> None:
    from vllm_graft.ascend.runner import AscendRunner  # the other runner's process has no use for it

    worker.device = worker._init_device()
    worker.model_runner = AscendRunner(worker.vllm_config, worker.device)
