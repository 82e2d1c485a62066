"""Keeps the engine's own traffic on this machine, and lets nothing call out."""

from collections.abc import Callable
from typing import Any

from vllm_graft.ascend.switch import with_runner_v2
from vllm_graft.devices.group import meet
from vllm_graft.engine import network
from vllm_graft.errors import UnsupportedError

own_address = with_runner_v2(network.own_address)
rendezvous = with_runner_v2(network.rendezvous)
engine_socket = with_runner_v2(network.engine_socket)


@with_runner_v2
def join_ranks(original: Callable[[Any], None], worker: Any) -> None:
    """vLLM keeps a process group that has already started."""
    meet(worker.distributed_init_method, worker.rank, worker.parallel_config.world_size, "hccl")
    original(worker)


@with_runner_v2
def sends_usage_stats(_original: object) -> bool:
    return False


@with_runner_v2
def refuse_media(_original: object, *_: object) -> None:
    raise UnsupportedError("model runner v2 on Ascend takes no media, so no URL is fetched")
