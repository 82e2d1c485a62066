"""Moves a step's index arrays to the device, several in one copy."""

import math

import numpy as np
import torch
from numpy.typing import ArrayLike

Shapes = list[tuple[int, ...]]
_GAPS = np.zeros(0, dtype=np.int64), np.zeros(1, dtype=np.int64)


class Upload:
    def __init__(self, device: torch.device) -> None:
        self.device = device

    def __call__(self, *arrays: ArrayLike) -> list[torch.Tensor]:
        """int64 tensors with the arrays' shapes."""
        pieces = [np.asarray(array, dtype=np.int64) for array in arrays]
        # Each starts on a 16-byte boundary, or Triton would compile a kernel once for each alignment.
        packed = np.concatenate([part for piece in pieces for part in (piece, _GAPS[piece.size % 2])], axis=None)
        return self._move(torch.from_numpy(packed), [piece.shape for piece in pieces])

    def _move(self, packed: torch.Tensor, shapes: Shapes) -> list[torch.Tensor]:
        return _unpacked(packed.to(self.device, non_blocking=True), shapes)


class FixedUpload(Upload):
    """Sends the n-th upload of every step to the same address, as a CUDA graph needs."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._buffers: dict[int, torch.Tensor] = {}
        self._views: dict[int, tuple[Shapes, torch.Tensor, list[torch.Tensor]]] = {}  # they cost more than the copy
        self._next, self._frozen = 0, False

    def rewind(self) -> None:
        self._next = 0

    def freeze(self) -> None:
        """Until now, buffers grow to fit."""
        self._frozen = True

    def _move(self, packed: torch.Tensor, shapes: Shapes) -> list[torch.Tensor]:
        number, self._next = self._next, self._next + 1
        if number not in self._views or self._views[number][0] != shapes:
            if not self._frozen and len(packed) > len(self._buffers.get(number, ())):
                self._buffers[number] = torch.empty_like(packed, device=self.device)
            used = self._buffers[number][: len(packed)]
            self._views[number] = shapes, used, _unpacked(used, shapes)
        _, used, pieces = self._views[number]
        used.copy_(packed, non_blocking=True)
        return pieces


def _unpacked(packed: torch.Tensor, shapes: Shapes) -> list[torch.Tensor]:
    pieces, start = [], 0
    for shape in shapes:
        size = math.prod(shape)
        pieces.append(packed[start : start + size].view(shape))
        start += size + size % 2
    return pieces
