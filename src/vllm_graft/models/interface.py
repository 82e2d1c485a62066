"""What the runner gives a model, and what it asks of one."""

from dataclasses import dataclass, field
from typing import Protocol

import torch

from vllm_graft.kernels.attention.paged import PagedAttention, Planner
from vllm_graft.kernels.attention.spec import Spec
from vllm_graft.kernels.recurrence import Recurrence
from vllm_graft.models.images import Image


@dataclass
class Batch:
    tokens: torch.Tensor
    positions: torch.Tensor  # [3, tokens]: time, row and column, which are equal for text
    logit_rows: torch.Tensor
    attention: PagedAttention
    kv: list[torch.Tensor]  # for each layer that attends
    recurrence: Recurrence | None
    states: list[tuple[torch.Tensor, ...]]  # for each recurrent layer
    embeddings: list[tuple[int, torch.Tensor]] = field(default_factory=list)  # replace the tokens' from that row on


class Vision(Protocol):
    largest_image: Image

    def encode(self, image: Image, planner: Planner) -> torch.Tensor:
        """[image tokens, hidden]"""

    def reduces(self, image: Image) -> list[tuple[int, int]]:
        """The shapes that `encode` all-reduces."""


@dataclass(frozen=True)
class Recurrent:
    layers: int
    conv_width: int
    tensors: list[tuple[tuple[int, ...], torch.dtype]]  # one layer's state for one sequence


class Model(Protocol):
    attention: list[Spec]  # for each layer that attends
    recurrent: Recurrent | None
    vision: Vision | None

    def forward(self, batch: Batch) -> torch.Tensor:
        """[tokens, hidden]"""

    def logits(self, hidden: torch.Tensor, rows: torch.Tensor) -> torch.Tensor | None:
        """[rows, vocabulary] on rank 0."""
