"""Puts our workers into vLLM's GPU executors, whatever the device, and watches over their processes."""

import logging
import os
import threading
import time
import weakref
from collections.abc import Callable
from multiprocessing.connection import wait
from multiprocessing.util import Finalize, is_exiting
from types import SimpleNamespace
from typing import Any, NoReturn

from vllm.executor.multiproc_worker_utils import JOIN_TIMEOUT_S, WorkerMonitor
from vllm.logger import init_logger
from vllm.utils import cuda_device_count_stateless

from vllm_graft.engine.config import takes_own_engine
from vllm_graft.engine.logs import explained
from vllm_graft.errors import UnsupportedError

logger = init_logger("vllm.graft")


def executor_class(original: Callable[..., type], cls: type, engine_config: Any) -> type:
    as_gpu = SimpleNamespace(device_type="cuda")
    return original(cls, SimpleNamespace(parallel_config=engine_config.parallel_config, device_config=as_gpu))


def worker_class(_original: object, executor: Any) -> tuple[str, str, None]:
    return "vllm_graft.engine." + ("worker" if takes_own_engine(executor.model_config) else "stock"), "Worker", None


def prepare_processes(_original: object, executor: Any) -> None:
    os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"  # neither CUDA nor OpenMP survives a fork
    ranks = executor.parallel_config.world_size
    if executor.device_config.device_type == "cuda" and (cards := cuda_device_count_stateless()) < ranks:
        raise UnsupportedError(f"-tp {ranks} needs {ranks} cards, and this machine shows {cards}")
    # Before queues close, at priority 10. In a child process, atexit would come only after the ranks have been ended.
    Finalize(None, _stand_down, exitpriority=20)


def _stand_down() -> None:
    """Python ends the ranks at exit. vLLM would report their death, or start a thread and wait for it for ever."""
    for monitor in threading.enumerate():
        if isinstance(monitor, WorkerMonitor):
            if monitor._close:  # already shut down, but a thread may have yet to read that from its queue
                monitor.result_handler.join(JOIN_TIMEOUT_S)
            monitor._close = True


def first_rank(executor: Any) -> Any:
    """The worker in this process. Under Ray it is wrapped."""
    return executor.driver_worker.worker if executor.uses_ray else executor.driver_worker


def watch_ranks(executor: Any) -> None:
    """Ends this process when a rank dies: rank 0 may be inside a collective that would wait for it for ever."""
    if executor.parallel_config.world_size == 1:
        return
    if executor.uses_ray:
        watch = threading.Thread(target=_watch_actors, args=(weakref.ref(executor),))
    else:
        watch = threading.Thread(target=_watch_processes, args=([worker.process for worker in executor.workers],))
    watch.daemon = True
    watch.start()


def _watch_processes(processes: list[Any]) -> None:
    ended = wait([process.sentinel for process in processes])
    rank, process = next((rank, process) for rank, process in enumerate(processes, 1) if process.sentinel in ended)
    process.join(2)
    if process.exitcode != 0 and not is_exiting():  # at exit, Python itself terminates them
        die(f"rank {rank} died with exit code {process.exitcode}")


def _watch_actors(executor: Callable[[], Any]) -> None:
    import ray

    while threading.main_thread().is_alive() and (workers := getattr(executor(), "workers", None)):
        pending = {worker.get_node_ip.remote(): rank for rank, worker in enumerate(workers, 1)}
        del workers
        while pending:  # a busy actor answers late, and a dead one at once
            (answer,), _ = ray.wait(list(pending))
            try:
                ray.get(answer)
            except ray.exceptions.RayActorError:
                if executor() and threading.main_thread().is_alive():
                    die(f"rank {pending[answer]} died")
                return
            del pending[answer]
        time.sleep(1)


def die(cause: str) -> NoReturn:
    if not explained.is_set():
        logger.critical("Stopping: %s", cause)
    logging.shutdown()
    os._exit(1)
