"""Moves a step's index arrays to the device, several in one copy."""

import numpy as np
import torch
from numpy.typing import ArrayLike


class Upload:
    def __init__(self, device: torch.device) -> None:
        self.device = device

    def __call__(self, *arrays: ArrayLike) -> list[torch.Tensor]:
        """int64 tensors with the arrays' shapes."""
        pieces = [np.asarray(array, dtype=np.int64) for array in arrays]
        # Each starts on a 16-byte boundary, or Triton would compile a kernel once for each alignment.
        starts = np.cumsum([0] + [piece.size + piece.size % 2 for piece in pieces]).tolist()
        packed = np.zeros(starts[-1], dtype=np.int64)
        for piece, start in zip(pieces, starts):
            packed[start : start + piece.size] = piece.ravel()
        moved = self._move(torch.from_numpy(packed))
        return [moved[start : start + piece.size].view(piece.shape) for piece, start in zip(pieces, starts)]

    def _move(self, packed: torch.Tensor) -> torch.Tensor:
        return packed.to(self.device, non_blocking=True)


class FixedUpload(Upload):
    """Sends the n-th upload of every step to the same address, as a CUDA graph needs."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._buffers: dict[int, torch.Tensor] = {}
        self._next, self._frozen = 0, False

    def rewind(self) -> None:
        self._next = 0

    def freeze(self) -> None:
        """Until now, buffers grow to fit."""
        self._frozen = True

    def _move(self, packed: torch.Tensor) -> torch.Tensor:
        number, self._next = self._next, self._next + 1
        if not self._frozen and len(packed) > len(self._buffers.get(number, ())):
            self._buffers[number] = torch.empty_like(packed, device=self.device)
        return self._buffers[number][: len(packed)].copy_(packed, non_blocking=True)
