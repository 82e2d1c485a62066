"""A sequence of tokens, as the scheduler sees it."""

import hashlib
from array import array
from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from vllm_graft.engine.drafter import Drafter
from vllm_graft.models.images import Image


@dataclass(eq=False)
class Sequence:
    tokens: list[int]  # the prompt, then the output
    most_length: int
    order: tuple[float, ...] = ()  # lower runs first, and is preempted last
    images: list[Image] = field(default_factory=list)
    branch_points: list[int] = field(default_factory=list)  # where later prompts are likely to part from this one
    scored: int | None = None  # if prompt logprobs are wanted, how many tokens' logits have been seen
    salt: bytes = b""
    drafter: Drafter | None = None

    computed: int = 0
    cached: int | None = None  # prompt tokens that were never computed for it
    keys: list[bytes] = field(default_factory=list)
    blocks: np.ndarray = field(default_factory=lambda: np.empty(0, dtype=np.int64))
    state: int | None = None
    snapshot_points: set[int] = field(default_factory=set)
    latest_slot: int | None = None  # the state at `latest_position`, the last block edge that decode passed
    latest_position: int = 0

    alone_until: int = 0  # after a failed step it runs alone, until it is past where that step would have ended
    most_tokens: int | None = None  # in one step; lowered when it fails alone

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)

    @property
    def remaining(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def wants_scores(self) -> bool:
        return self.scored is not None and self.scored < self.prompt_length - 1

    @property
    def room_for_drafts(self) -> int:
        """None in a prompt, or while a failure is being tracked down."""
        decodes = self.remaining == 1 and self.computed >= self.prompt_length and not self.alone_until
        return self.most_length - len(self.tokens) - 1 if decodes else 0

    def block_keys(self, length: int, block_size: int) -> list[bytes]:
        """Extends `keys` over the whole blocks of `length` tokens. A key covers everything up to its block's end."""
        first, stop = len(self.keys) * block_size, length // block_size * block_size
        if first >= stop:
            return self.keys
        data, pictures = array("q", self.tokens[first:stop]).tobytes(), defaultdict[int, bytes](bytes)
        for image in self.images:
            pictures[(image.start - first) // block_size] += image.start.to_bytes(8, "little") + image.digest
        key, size = self.keys[-1] if self.keys else hashlib.sha256(self.salt).digest(), 8 * block_size
        for block in range(len(data) // size):
            key = hashlib.sha256(key + data[block * size : (block + 1) * size] + pictures.get(block, b"")).digest()
            self.keys.append(key)
        return self.keys
