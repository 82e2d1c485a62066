"""The delta rule in Triton: two launches a layer for a decode, and five for prompts.

Several programs read each history, so a launch of its own overwrites them afterwards: in a decode, all layers' at once.
"""

from collections.abc import Sequence

import numpy as np
import torch
import triton

from vllm_graft.devices.tiles import padded
from vllm_graft.kernels.delta.chunked import CHUNK, Cuts
from vllm_graft.kernels.delta.spec import FIXED_SNAPSHOTS, Caches, Layers, Run, Tensor, Walk
from vllm_graft.kernels.fused import delta_kernels as kernels
from vllm_graft.kernels.language import CHAIN, cdiv
from vllm_graft.kernels.upload import Upload

_CONVOLVED = 32  # tokens that one program convolves
_NARROWEST = 64  # for a head of 32 in 16 bits, the assembler of Triton 3.6 gives Hopper a wrong address
_PART = 32  # columns of a state that one program carries


class _Form:
    paths: Tensor
    saves: Tensor

    def __init__(self, layers: Layers, caches: Caches) -> None:
        self.layers, self.caches = layers, caches
        self.rows = layers.width, layers.channels, layers.conv_width
        self.back = triton.next_power_of_2(layers.conv_width)
        sizes, least = (layers.key_size, layers.value_size), _NARROWEST if caches.histories.itemsize == 2 else 0
        self.heads = layers.heads, *sizes, *(padded(max(size, least)) for size in sizes)
        self.part = min(_PART, self.heads[-1])

    def _small_weights(self, layer: int) -> tuple[Tensor, Tensor, Tensor]:
        return self.layers.taps[layer], self.layers.bias[layer], self.layers.rates[layer]

    def _new_read(self, projected: Tensor) -> Tensor:
        return projected.new_empty((projected.shape[0], self.layers.heads, self.heads[-1]), dtype=torch.float32)

    def _finish(self, read: Tensor, projected: Tensor, out: Tensor) -> None:
        (tokens, heads, values), layers = read.shape, self.layers
        shape = *self.rows[:2], heads, layers.value_size, values, 8
        kernels.finish[tokens, cdiv(heads, 8)](read, projected, out, layers.read_out_eps, *shape, **CHAIN)

    def _save_histories(self, projected: Tensor, histories: Tensor) -> None:
        """Both have the layers as their first dimension."""
        grid = cdiv(self.layers.channels, 512), len(self.paths), len(projected)
        sizes = projected.shape[1], histories.shape[1], *self.rows, self.back, 512
        kernels.save_histories[grid](projected, histories, self.paths, self.saves, *sizes)


class Stepped(_Form):
    def __init__(self, walks: Sequence[Walk], layers: Layers, caches: Caches, upload: Upload) -> None:
        super().__init__(layers, caches)
        count = len(walks[0].targets)
        self.paths, self.saves = upload(
            [(n * count, walk.source, n * count, (n + 1) * count, 0) for n, walk in enumerate(walks)],
            [(done, slot, 0) for walk in walks for done, slot in enumerate(walk.targets, 1)],
        )
        self.seen: dict[int, Tensor] = {}

    def __call__(self, layer: int, projected: Tensor, out: Tensor) -> None:
        layers, (histories, states), read = self.layers, self.caches, self._new_read(projected)
        kernels.step[self.heads[-1] // self.part, layers.heads, self.paths.shape[0]](
            projected, read, histories[layer], states[layer], *self._small_weights(layer), self.paths, self.saves,
            *self.rows, layers.key_heads, *self.heads, self.part, num_warps=1, num_stages=1, **CHAIN,
        )  # fmt: skip
        self._finish(read, projected, out)
        self.seen[layer] = projected
        if layer == layers.count - 1:
            self._save_histories(torch.stack([self.seen.pop(each) for each in range(layers.count)]), histories)


class Chunked(_Form):
    def __init__(self, runs: Sequence[Run], layers: Layers, caches: Caches, upload: Upload, shared_memory: int) -> None:
        super().__init__(layers, caches)
        *_, keys, values = self.heads
        itemsize = caches.histories.itemsize
        self.chunk = CHUNK * 2 // itemsize
        self.row_size = 3 * keys + values + self.chunk
        self.stages = max(1, min(3, shared_memory // (self.chunk * self.row_size * itemsize)))

        cuts, numbers = Cuts(runs, self.chunk), np.arange(len(runs) + 1)
        first_chunks, first_saves = cuts.runs.searchsorted(numbers[:-1]), cuts.saved_runs.searchsorted(numbers)
        first_rows = cuts.first_rows[first_chunks]
        chunks = np.stack([cuts.runs, cuts.first_rows - first_rows[cuts.runs], cuts.lengths], 1)
        if upload.fixed:  # empty chunks make up the number
            most = cuts.tokens // self.chunk + len(runs) + FIXED_SNAPSHOTS
            chunks = np.pad(chunks, ((0, most - len(chunks)), (0, 0)))
        self.chunks, self.paths, self.saves = upload(
            chunks,
            np.stack([first_rows, cuts.slots, first_saves[:-1], first_saves[1:], first_chunks], 1),
            np.stack([cuts.saved_ends - first_rows[cuts.saved_runs], cuts.saved_slots, cuts.saved_chunks + 1], 1),
        )

    def __call__(self, layer: int, projected: Tensor, out: Tensor) -> None:
        layers, (histories, states), (heads, *_, values) = self.layers, self.caches, self.heads
        prepared = projected.new_empty((len(projected), heads, self.row_size))
        read = self._new_read(projected)
        decays = read.new_empty(len(self.chunks) * heads)
        mixed, (taps, bias, rates) = projected.new_empty((len(projected), layers.channels)), self._small_weights(layer)
        tables, sizes = (self.paths, self.chunks), (layers.key_heads, *self.heads, self.chunk)
        pieces = len(self.chunks) * self.chunk // _CONVOLVED * (2 * layers.key_heads + heads)
        kernels.convolve[(pieces,)](
            projected, histories[layer], taps, *tables, mixed, *self.rows, *sizes, _CONVOLVED, num_warps=8
        )
        kernels.prepare[(len(decays),)](
            projected, mixed, bias, rates, *tables, prepared, decays, *self.rows[:2], *sizes, projected.itemsize == 2
        )
        kernels.scan[values // self.part, heads, len(self.paths)](
            prepared, decays, read, states[layer], self.paths, self.saves, *self.heads, self.chunk, self.part,
            num_stages=self.stages,
        )  # fmt: skip
        self._finish(read, projected, out)
        self._save_histories(projected[None], histories[layer, None])
