"""What every form of attention is told."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch


@dataclass(frozen=True)
class Spec:
    heads: int
    kv_heads: int
    head_size: int
    block_size: int
    dtype: torch.dtype
    scale: float
    causal: bool = True
    window: int | None = None  # keys that a token sees, its own included
    soft_cap: float | None = None
    alibi_slopes: tuple[float, ...] | None = None
    wide: bool = False  # the torch forms multiply in float32 even where float16 would do

    @property
    def group(self) -> int:
        return self.heads // self.kv_heads

    @property
    def matmul_dtype(self) -> torch.dtype:
        """A torch matmul rounds scores to its own type, and bfloat16's 8 bits are too few for them."""
        return torch.float16 if self.dtype == torch.float16 and not self.wide else torch.float32

    def first_key(self, position: int) -> int:
        return max(0, position + 1 - self.window) if self.window else 0


class Span(NamedTuple):
    """A sequence's share of a step: `count` query rows from `row` on, which are its last tokens of `length`."""

    row: int
    count: int  # type: ignore[assignment]
    length: int
    blocks: np.ndarray

    @property
    def position(self) -> int:
        return self.length - self.count


Form = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor], None]

# The torch forms hold at most this many bytes of gathered keys and values, and as many again of scores, twice.
WORKSPACE = 512 << 20


def joined_tables(spans: Sequence[Span], block_size: int) -> tuple[np.ndarray, list[int]]:
    """The blocks in use, span after span, and where each span's begin."""
    tables = [span.blocks[: -(-span.length // block_size)] for span in spans]
    return np.concatenate(tables), [0, *itertools.accumulate(map(len, tables[:-1]))]


def numbered(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For things that come in runs of `counts`: the run of each, and its place in that run."""
    run = np.repeat(np.arange(len(counts)), counts)
    return run, np.arange(len(run)) - (np.cumsum(counts) - counts)[run]


def slopes_of(spec: Spec, device: torch.device) -> torch.Tensor | None:
    return None if spec.alibi_slopes is None else torch.tensor(spec.alibi_slopes, dtype=torch.float32, device=device)


def is_run(numbers: np.ndarray) -> bool:
    return bool((np.diff(numbers) == 1).all())
