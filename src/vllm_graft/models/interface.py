"""What the runner gives a model, and what it asks of one."""

from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import torch

from vllm_graft.kernels.attention.paged import PagedAttention, Planner
from vllm_graft.kernels.attention.spec import Spec
from vllm_graft.kernels.delta.recurrence import Recurrence
from vllm_graft.kernels.delta.spec import Layers
from vllm_graft.models.images import Image

GUESS = -1  # among a step's tokens: a draft that the draft head is to fill in


class Carry(NamedTuple):
    """The draft head pairs each token with the hidden state before it, which is kept with the recurrent state."""

    kept: torch.Tensor  # [slots, hidden]
    sources: torch.Tensor  # a slot for each sequence
    previous: torch.Tensor  # for each token, a row of those slots followed by this step's rows
    saved_rows: torch.Tensor
    saved_slots: torch.Tensor


@dataclass
class Batch:
    tokens: torch.Tensor
    positions: torch.Tensor  # [3, tokens]: time, row and column, which are equal for text
    logit_rows: torch.Tensor
    attention: PagedAttention
    kv: list[torch.Tensor]  # for each layer that attends
    recurrence: Recurrence | None = None
    carry: Carry | None = None
    guesses: list[PagedAttention] = field(default_factory=list)  # for each pass of the draft head
    embeddings: list[tuple[int, torch.Tensor]] = field(default_factory=list)  # replace the tokens' from that row on


class Vision(Protocol):
    largest_image: Image

    def encode(self, image: Image, planner: Planner) -> torch.Tensor:
        """[image tokens, hidden]"""

    def reduces(self, image: Image) -> list[tuple[int, int]]:
        """The shapes that `encode` all-reduces."""


class Model(Protocol):
    attention: list[Spec]  # for each layer that attends
    delta: Layers | None
    vision: Vision | None
    carried: int  # the size of the hidden state that its draft head takes; 0 without one

    def forward(self, batch: Batch) -> torch.Tensor:
        """[tokens, hidden]. Fills in the guesses among `batch.tokens`."""

    def logits(self, hidden: torch.Tensor, rows: torch.Tensor) -> torch.Tensor | None:
        """[rows, vocabulary] on rank 0."""

    def drop_draft_head(self) -> None: ...
