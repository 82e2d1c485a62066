"""Keeps the ranks in step: one message to them for each step, and every collective matched even if a rank fails."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from vllm.distributed import get_tp_group

from vllm_graft.devices import release_reserve
from vllm_graft.engine import plan as plans

_FRAME = 2048  # bytes; a decode step's plan fits, and a larger one takes a second broadcast

Shape = tuple[tuple[int, ...], torch.dtype]


class FatalError(RuntimeError):
    """The device is lost, or the ranks are out of step."""


class Ranks:
    def __init__(self, device: torch.device) -> None:
        self.device, self.group = device, get_tp_group()
        self.count: int = self.group.world_size
        self._made: list[Shape] = []
        self._all_reduce = self.group.all_reduce
        if self.count > 1:  # vLLM's layers and ours both call these
            self.group.all_reduce = lambda tensor: self._counted(self._all_reduce, tensor)
            self.group.gather = self._gather

    def send(self, plan: plans.Plan | None) -> None:
        """None lets the other ranks rest."""
        if self.count > 1:
            body = plans.encode(plan)
            message = np.frombuffer(bytearray((len(body).to_bytes(8, "little") + body).ljust(_FRAME)), dtype=np.uint8)
            self._broadcast(message[:_FRAME])
            self._broadcast(message[_FRAME:])

    def receive(self) -> plans.Plan | None:
        frame = self._broadcast(np.empty(_FRAME, dtype=np.uint8))
        length = int.from_bytes(frame[:8].tobytes(), "little")
        rest = self._broadcast(np.empty(max(0, 8 + length - _FRAME), dtype=np.uint8))
        return plans.decode(np.concatenate([frame, rest])[8 : 8 + length].tobytes())

    def least(self, number: int) -> int:
        agreed = torch.tensor(number)
        dist.all_reduce(agreed, dist.ReduceOp.MIN, group=self.group.cpu_group)
        return int(agreed)

    def begin_step(self) -> list[Shape]:
        """Returns the list in which this step's collectives are noted."""
        self._made = []
        return self._made

    def finish_failed_step(self, collectives: list[Shape]) -> None:
        """Joins the all-reduces and the final gather that this rank missed, with NaN, which rank 0 notices."""
        with _fatal("the device is lost"):
            release_reserve(self.device)  # it may be what a library lacked, which would fail every retry too
            torch.zeros(1, device=self.device).item()
        with _fatal("a failed step could not be finished"):
            for number in range(len(self._made), len(collectives)):
                shape, dtype = collectives[number]
                collective = self._gather if number == len(collectives) - 1 else self._all_reduce
                collective(torch.full(shape, torch.nan, dtype=dtype, device=self.device))

    def _gather(self, logits: torch.Tensor, *_: int) -> torch.Tensor | None:
        """Joins the ranks' columns on rank 0. Allocating is kept apart, since running out of memory is not fatal."""
        with torch.inference_mode(False):  # torch 2.1's gloo fills them in a thread that is not in that mode
            parts = None if self.group.rank_in_group else list(logits.new_empty((self.count, *logits.shape)))
        self._counted(lambda own: dist.gather(own, parts, group=self.group.device_group), logits.contiguous())
        return None if parts is None else torch.cat(parts, -1)

    def _counted(self, collective: Callable[[torch.Tensor], Any], tensor: torch.Tensor) -> Any:
        with _fatal("a rank is unreachable"):
            result = collective(tensor)
        self._made.append((tuple(tensor.shape), tensor.dtype))
        return result

    def _broadcast(self, data: np.ndarray) -> np.ndarray:
        if len(data):
            with _fatal("a rank is unreachable"):
                dist.broadcast(torch.from_numpy(data), src=0, group=self.group.cpu_group)
        return data


@contextmanager
def _fatal(cause: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise FatalError(f"{cause}: {error}") from error
