"""The tensors behind the pools, on the device and on the host."""

import math
from dataclasses import dataclass

import numpy as np
import torch

from vllm_graft.engine.plan import Moves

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

    def zeros(self, places: int, device: torch.device) -> torch.Tensor:
        shape = (*self.outer, places, *self.inner)
        if device.type != "cpu" or not places:
            return torch.zeros(shape, dtype=self.dtype, device=device)
        untouched = np.zeros(places * self.place_bytes, dtype=np.uint8)  # pages cost nothing until they are written
        return torch.from_numpy(untouched).view(self.dtype).view(shape)


class Storage:
    """Has one more place on the device than its pool knows of: `scratch`, for the padding of a graph's batch."""

    def __init__(self, layouts: list[Layout], places: int, host_places: int, device: torch.device) -> None:
        self.layouts, self.device, self.scratch = layouts, device, places
        self.tensors = [layout.zeros(places + 1, device) for layout in layouts]
        self._host = [layout.zeros(host_places, torch.device("cpu")) for layout in layouts]

    def apply(self, moves: Moves) -> None:
        self._zero(moves.clears)
        self._copy(moves.spills, self.tensors, self._host)
        self.copy(moves.copies)
        self._copy(moves.loads, self._host, self.tensors)
        self._zero(moves.resets)

    def copy(self, pairs: list[tuple[int, int]]) -> None:
        self._copy(pairs, self.tensors, self.tensors)

    def _zero(self, places: list[int]) -> None:
        if places:
            index = torch.tensor(places).to(self.device, non_blocking=True)
            for layout, tensor in zip(self.layouts, self.tensors):
                tensor.index_fill_(len(layout.outer), index, 0)

    def _copy(self, pairs: list[tuple[int, int]], sources: list[torch.Tensor], targets: list[torch.Tensor]) -> None:
        for layout, source, target in zip(self.layouts, sources, targets):
            dim, most = len(layout.outer), max(1, _PIECE // layout.place_bytes)
            for start in range(0, len(pairs), most):
                read, write = torch.tensor(pairs[start : start + most]).T.contiguous()
                piece = source.index_select(dim, read.to(source.device, non_blocking=True)).to(target.device)
                target.index_copy_(dim, write.to(target.device, non_blocking=True), piece)
