"""Runner v2's block tables, in torch forms."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.v1.worker.gpu.block_table import BlockTables

from vllm_graft.ascend.steps import token_owners
from vllm_graft.kernels.upload import Upload


class AscendBlockTables(BlockTables):
    def __init__(self, **sizes: Any) -> None:
        super().__init__(**sizes)
        self._lengths = np.zeros((self.num_kv_cache_groups, self.max_num_reqs), dtype=np.int64)

    def _make_ptr_tensor(self, _tables: object) -> None:
        """Only Triton follows addresses, and they would need uint64 on the device."""

    def append_block_ids(
        self,
        req_indices: list[int],
        cu_num_new_blocks: Sequence[list[int]],
        new_block_ids: Sequence[list[int]],
        overwrite: list[bool],
    ) -> None:
        for table, lengths, starts, blocks in zip(self.block_tables, self._lengths, cu_num_new_blocks, new_block_ids):
            counts, kept = np.diff(starts), np.where(overwrite, 0, lengths[req_indices])
            lengths[req_indices] = kept + counts
            if blocks:
                columns = np.repeat(kept - starts[:-1], counts) + np.arange(len(blocks))
                rows, places, ids = Upload(self.device)(np.repeat(req_indices, counts), columns, blocks)
                table[rows, places] = ids.int()

    def gather_block_tables(self, idx_mapping: Tensor) -> tuple[Tensor, ...]:
        slots = idx_mapping.long()
        pairs = zip(self.block_tables, self.input_block_tables)
        return tuple(gathered[: len(slots)].copy_(table[slots]) for table, gathered in pairs)

    def compute_slot_mappings(self, query_start_loc: Tensor, positions: Tensor) -> Tensor:
        """[groups, tokens], in the int32 that Ascend's cache op takes."""
        owners, _, _ = token_owners(query_start_loc, len(positions))
        pairs = zip(self.input_block_tables, self.block_sizes)
        return torch.stack([table[owners, positions // size] * size + positions % size for table, size in pairs]).int()
