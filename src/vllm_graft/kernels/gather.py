"""Row gathers at the speed of a copy."""

import torch


def words(table: torch.Tensor) -> torch.Tensor:
    """A contiguous table's rows as 8-byte words where they divide so: older torch copies one element to a thread."""
    flat = table.flatten(1)
    return flat.view(torch.int64) if flat.shape[1] * flat.element_size() % 8 == 0 else flat


def gather_rows(table: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    return words(table).index_select(0, rows).view(table.dtype).view(-1, *table.shape[1:])
