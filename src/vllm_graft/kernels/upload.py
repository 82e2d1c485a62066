"""Moves a step's index arrays to the device, several in one copy, and its tokens back."""

import functools
import math
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import ArrayLike

Shapes = tuple[tuple[int, ...], ...]
_GAPS = np.zeros(0, dtype=np.int64), np.zeros(1, dtype=np.int64)


class Upload:
    fixed = False  # whether a graph holds the step, so that its launches must not depend on how it is cut up

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def __call__(self, *arrays: ArrayLike) -> list[torch.Tensor]:
        """int64 tensors with the arrays' shapes."""
        pieces = [np.asarray(array, dtype=np.int64) for array in arrays]
        # Each starts on a 16-byte boundary, or Triton would compile a kernel once for each alignment.
        packed = np.concatenate([part for piece in pieces for part in (piece, _GAPS[piece.size % 2])], axis=None)
        return self._move(packed, tuple(piece.shape for piece in pieces))

    def _move(self, packed: np.ndarray, shapes: Shapes) -> list[torch.Tensor]:
        return _unpacked(torch.from_numpy(packed).to(self.device, non_blocking=True), shapes)


class FixedUpload(Upload):
    """Gives the n-th upload of every step the same address, as a CUDA graph needs.

    Only an upload's last array may vary in size. Nothing moves before `send`.
    """

    fixed = True

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._buffers: dict[int, torch.Tensor] = {}
        self._versions: list[list[np.ndarray]] = []
        self._views = functools.lru_cache(256)(lambda number, shapes: _unpacked(self._buffers[number], shapes))
        self._frozen = False

    def begin(self, another_version: bool = False) -> None:
        self._versions = [*self._versions, []] if another_version else [[]]

    def freeze(self) -> None:
        """Until now, buffers grow to fit."""
        self._frozen = True

    def send(self, version: torch.Tensor | None = None) -> None:
        """The device itself picks one of several versions. The host waits for nothing."""
        sizes = [max(map(len, each)) for each in zip(*self._versions, strict=True)]
        staged = torch.empty((len(self._versions), sum(sizes)), dtype=torch.int64, pin_memory=self.device.type != "cpu")
        for row, uploads in zip(staged.numpy(), self._versions):
            start = 0
            for packed, size in zip(uploads, sizes):
                row[start : start + len(packed)] = packed
                start += size
        moved = staged.to(self.device, non_blocking=True)
        chosen = moved if version is None else moved.index_select(0, version)
        targets = [self._buffers[number][:size] for number, size in enumerate(sizes)]
        torch._foreach_copy_(targets, chosen[0].split_with_sizes(sizes))

    def _move(self, packed: np.ndarray, shapes: Shapes) -> list[torch.Tensor]:
        number = len(self._versions[-1])
        self._versions[-1].append(packed)
        if not self._frozen and len(packed) > len(self._buffers.get(number, ())):
            self._buffers[number] = torch.empty(len(packed), dtype=torch.int64, device=self.device)
            self._views.cache_clear()
        return self._views(number, shapes)


def download(tensor: torch.Tensor) -> Callable[[], list[int]]:
    """Starts a copy to the host. Reading it does not wait for work that is queued later."""
    if not tensor.is_cuda:
        return tensor.tolist
    copy, arrived = tensor.to("cpu", non_blocking=True), torch.cuda.Event()
    arrived.record()

    def read() -> list[int]:
        arrived.synchronize()
        return copy.tolist()

    return read


def _unpacked(packed: torch.Tensor, shapes: Shapes) -> list[torch.Tensor]:
    pieces, start = [], 0
    for shape in shapes:
        size = math.prod(shape)
        pieces.append(packed[start : start + size].view(shape))
        start += size + size % 2
    return pieces
