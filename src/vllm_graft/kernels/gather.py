"""Row gathers at the speed of a copy."""

import torch


def gather_rows(table: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """`table[rows]` for a contiguous table, moved in 8-byte words: older torch copies one element to a thread."""
    flat = table.flatten(1)
    words = flat.view(torch.int64) if flat.shape[1] * flat.element_size() % 8 == 0 else flat
    return words.index_select(0, rows).view(table.dtype).view(-1, *table.shape[1:])
