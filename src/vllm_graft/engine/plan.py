"""A step's plan: all that a rank needs to know. Ranks keep nothing about a sequence between steps."""

import msgspec
import numpy as np

from vllm_graft.models.images import Image
from vllm_graft.models.interface import GUESS


class Work(msgspec.Struct, array_like=True):
    """One sequence's share of a step."""

    tokens: list[int]
    position: int  # tokens already computed
    blocks: np.ndarray
    logits: int = 1  # wanted for this many of the last tokens
    drafts: int = 0  # how many of the last tokens are drafts; equally many for all work of a step
    state: int = 0  # the slot of its recurrent state
    source: int | None = None  # a slot that a decode reads the state from instead
    spares: list[int] = []  # slots for the state before each draft
    snapshots: list[tuple[int, int]] = []  # (position, slot): copy the state there once that many tokens are in it
    images: list[Image] = []  # those that overlap these tokens
    rotary_shift: int = 0  # what the images before them add to a token's position

    @property
    def first_state(self) -> int:
        return self.state if self.source is None else self.source

    @property
    def slots(self) -> list[int]:
        """For the state after each token of a decode."""
        return [*self.spares, self.state] if self.spares else [self.state] * (1 + self.drafts)

    @property
    def decodes(self) -> bool:
        return len(self.tokens) == 1 + self.drafts


class Moves(msgspec.Struct, array_like=True):
    """What happens to blocks or state slots before the model runs, in this order. Pairs are (source, target)."""

    clears: list[int] = []
    spills: list[tuple[int, int]] = []  # device to host
    copies: list[tuple[int, int]] = []
    loads: list[tuple[int, int]] = []  # host to device
    resets: list[int] = []  # cleared last, because their old content may be among the spills


class Plan(msgspec.Struct, array_like=True):
    work: list[Work]  # decodes first
    kv: Moves = msgspec.field(default_factory=Moves)
    states: Moves = msgspec.field(default_factory=Moves)

    @property
    def guesses(self) -> int:
        """Passes of the draft head."""
        return self.work[0].drafts and self.work[0].drafts * any(GUESS in work.tokens for work in self.work)


def _as_runs(blocks: np.ndarray) -> tuple[list[int], list[int]]:
    """A block table is mostly neighbours, so it travels as each run's first block and length."""
    starts = np.flatnonzero(np.diff(blocks, prepend=-2) != 1)
    return blocks[starts].tolist(), np.diff(starts, append=len(blocks)).tolist()


def _from_runs(_: type, runs: tuple[list[int], list[int]]) -> np.ndarray:
    firsts, lengths = np.array(runs)
    return np.repeat(firsts - (np.cumsum(lengths) - lengths), lengths) + np.arange(lengths.sum())


encode = msgspec.msgpack.Encoder(enc_hook=_as_runs).encode
decode = msgspec.msgpack.Decoder(Plan | None, dec_hook=_from_runs).decode
