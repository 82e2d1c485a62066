"""The tensors behind the pools, on the device and on the host."""

import itertools
import math
import mmap
import weakref
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from vllm_graft.engine.plan import Moves
from vllm_graft.errors import GraftError

Tensor = torch.Tensor
Runs = list[tuple[slice, Tensor]]
_PIECE = 64 << 20  # bytes moved at a time


@dataclass(frozen=True)
class Layout:
    """A tensor of [*outer, places, *inner]."""

    outer: tuple[int, ...]
    inner: tuple[int, ...]
    dtype: torch.dtype

    @property
    def place_bytes(self) -> int:
        return math.prod(self.outer + self.inner) * self.dtype.itemsize

    def zeros(self, shape: tuple[int, ...], device: torch.device) -> Tensor:
        if device.type != "cpu" or not all(shape):
            return torch.zeros(shape, dtype=self.dtype, device=device)
        # Pages cost nothing until they are written. One more keeps pinned tensors from sharing any.
        untouched = np.zeros(math.prod(shape) * self.dtype.itemsize + mmap.PAGESIZE, dtype=np.uint8)[: -mmap.PAGESIZE]
        return torch.from_numpy(untouched).view(self.dtype).view(shape)


class Storage:
    """Has one more place on the device than its pool knows of: `scratch`, for the padding of a graph's batch.

    On the host, places are the first dimension, so that neighbours move in one copy.
    """

    def __init__(self, layouts: list[Layout], places: int, host_places: int, device: torch.device, pin: bool) -> None:
        self.layouts, self.device, self.scratch = layouts, device, places
        self.tensors = [each.zeros((*each.outer, places + 1, *each.inner), device) for each in layouts]
        self._dims = [len(each.outer) for each in layouts]
        self._host = [each.zeros((host_places, *each.outer, *each.inner), torch.device("cpu")) for each in layouts]
        self._pinned = pin and host_places > 0
        for tensor in self._host if self._pinned else ():  # torch's own pinned memory is rounded up to a power of two
            if int(torch.cuda.cudart().cudaHostRegister(tensor.data_ptr(), tensor.nbytes, 0)):
                raise GraftError("the host's share of the cache cannot be pinned in memory; lower --swap-space")
            weakref.finalize(self, _unpin, tensor).atexit = False

    def apply(self, moves: Moves) -> None:
        self._zero(moves.clears)
        for tensor, dim, index, runs in self._pieces(moves.spills):
            piece = tensor.index_select(dim, index).movedim(dim, 0).contiguous()
            for rows, host in runs:
                host.copy_(piece[rows], non_blocking=self._pinned)
        self.copy(moves.copies)
        for tensor, dim, index, runs in self._pieces([pair[::-1] for pair in moves.loads]):
            piece = tensor.new_empty((len(index), *runs[0][1].shape[1:]))
            for rows, host in runs:
                piece[rows].copy_(host, non_blocking=self._pinned)
            tensor.index_copy_(dim, index, piece.movedim(0, dim))
        self._zero(moves.resets)

    def copy(self, pairs: list[tuple[int, int]]) -> None:
        for source, target in pairs:
            for tensor, dim in zip(self.tensors, self._dims):
                tensor.select(dim, target).copy_(tensor.select(dim, source))

    def _zero(self, numbers: list[int]) -> None:
        if numbers:
            index = torch.tensor(numbers).to(self.device, non_blocking=True)
            for tensor, dim in zip(self.tensors, self._dims):
                tensor.index_fill_(dim, index, 0)

    def _pieces(self, pairs: list[tuple[int, int]]) -> Iterator[tuple[Tensor, int, Tensor, Runs]]:
        """Of pairs of a place here and one on the host: some places here, and each run of them on the host."""
        pairs = sorted(pairs, key=lambda pair: pair[1])
        for layout, tensor, dim, host in zip(self.layouts, self.tensors, self._dims, self._host):
            most = max(1, _PIECE // layout.place_bytes)
            for start in range(0, len(pairs), most):
                here, there = np.array(pairs[start : start + most]).T.copy()
                edges = [0, *(np.flatnonzero(np.diff(there) != 1) + 1), len(there)]
                runs = [(slice(a, b), host[there[a] : there[a] + b - a]) for a, b in itertools.pairwise(edges)]
                yield tensor, dim, torch.from_numpy(here).to(self.device, non_blocking=True), runs


def _unpin(tensor: Tensor) -> None:
    torch.cuda.synchronize()
    torch.cuda.cudart().cudaHostUnregister(tensor.data_ptr())
