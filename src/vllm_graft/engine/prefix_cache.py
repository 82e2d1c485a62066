"""Gives sequences their KV blocks and recurrent state, reusing what earlier ones computed.

KV can be resumed at any block. Recurrent state can be resumed only where a snapshot of it was taken, so a hybrid
model's hit ends at the last snapshot that the cached KV reaches. Nothing is cached before its step has succeeded.
"""

from dataclasses import dataclass

import numpy as np

from vllm_graft.engine.plan import Work
from vllm_graft.engine.pool import Tiers
from vllm_graft.engine.sequence import Sequence

SNAPSHOT_INTERVAL = 8192  # tokens
_GROWTH = 256  # tokens reserved ahead while there is room, so that a sequence's blocks stay neighbours


@dataclass(frozen=True)
class Capacity:
    block_size: int
    blocks: int
    host_blocks: int = 0
    states: int = 0  # 0 for a model without recurrent layers
    host_states: int = 0


class PrefixCache:
    def __init__(self, capacity: Capacity, reuse: bool) -> None:
        self.block_size, self.reuse, self.recurrent = capacity.block_size, reuse, capacity.states > 0
        self.kv = Tiers(capacity.blocks, capacity.host_blocks)
        self.states = Tiers(capacity.states, capacity.host_states)

    def admit(self, sequence: Sequence, running: list[Sequence]) -> bool:
        """Reserves room for all of a sequence's tokens, and moves it past those that are cached. False to wait."""
        if self.recurrent and not self.states.device.available:
            return False
        # The last token always runs, for its logits, and so do those whose logprobs are still owed.
        reusable = sequence.scored if sequence.wants_scores else len(sequence.tokens) - 1
        reusable = (reusable or 0) if self.reuse else 0
        keys = sequence.block_keys(reusable, self.block_size)[: reusable // self.block_size]
        known = hit = next((n for n, key in enumerate(keys) if key not in self.kv), len(keys))
        while self.recurrent and hit and keys[hit - 1] not in self.states:
            hit -= 1
        if known < len(keys) and any(self._will_compute(other, known, keys[known]) for other in running):
            return False
        needed = self._blocks_for(len(sequence.tokens))
        if (spare := -self.kv.shortfall(keys[:hit], needed)) < 0:
            return False

        sequence.blocks = self.kv.acquire(keys[:hit], needed + self._ahead(sequence, needed, spare))
        sequence.computed = hit * self.block_size
        sequence.cached = min(sequence.computed, sequence.prompt_length if sequence.cached is None else sequence.cached)
        if self.recurrent:
            sequence.state = self.states.private_copy(keys[hit - 1] if hit else None)
            sequence.snapshot_points = self._snapshot_points(sequence, known * self.block_size) if self.reuse else set()
        return True

    def grow(self, sequence: Sequence, drafts: int = 0) -> bool:
        """Makes room for a new token, and for drafts after it. False if there is none."""
        needed = self._blocks_for(len(sequence.tokens) + drafts)
        if (lacking := needed - len(sequence.blocks)) <= 0:
            return True
        if (spare := self.kv.device.available - lacking) < 0:
            return False
        more = self.kv.take(lacking + self._ahead(sequence, needed, spare), int(sequence.blocks[-1]))
        sequence.blocks = np.concatenate([sequence.blocks, more])
        return True

    @property
    def spare_states(self) -> int:
        """For what a sequence can do without. A quarter of the slots are left to new requests."""
        return max(0, self.states.device.available - self.states.device.size // 4)

    def assign_states(self, sequences: list[Sequence], work: list[Work]) -> None:
        """Gives a step its slots: first for the drafts, then for snapshots as far as slots allow."""
        if not self.recurrent:
            return
        for item in work if work[0].drafts else ():
            item.spares = self.states.take(item.drafts).tolist()
        for sequence, item in zip(sequences, work):
            self._assign_snapshots(sequence, item)

    def _assign_snapshots(self, sequence: Sequence, work: Work) -> None:
        assert sequence.state is not None
        work.state, end = sequence.state, work.position + len(work.tokens)
        work.source = sequence.latest_slot if 0 < sequence.latest_position == work.position else None
        points = sorted(point for point in sequence.snapshot_points if work.position < point <= end)
        points = points[max(0, len(points) - self.states.device.available) :]
        work.snapshots = [(point, int(self.states.take(1)[0])) for point in points]
        if end >= len(sequence.tokens) and self._may_end_a_block(work):
            self._prepare_for_an_edge(sequence)

    def _may_end_a_block(self, work: Work) -> bool:
        return self.reuse and (work.position + len(work.tokens)) % self.block_size <= work.drafts

    def _prepare_for_an_edge(self, sequence: Sequence) -> None:
        if self.reuse and sequence.latest_slot is None and self.spare_states:
            sequence.latest_slot = int(self.states.take(1)[0])

    def must_keep_states(self, work: Work) -> bool:
        """Whether a step that starts before this one is committed must not write where this one does."""
        return self.recurrent and (work.drafts > 0 or self._may_end_a_block(work))

    def assign_states_after(
        self, sequences: list[Sequence], last: list[Work], work: list[Work], moving: list[bool]
    ) -> None:
        """Gives slots to a decode that starts before the last is committed, as if none of its drafts were accepted."""
        if not self.recurrent:
            return
        for before, item, moves in zip(last, work, moving):
            taken = self.states.take(item.drafts + moves).tolist() if item.drafts + moves else []
            item.source, item.state, item.spares = before.slots[0], taken.pop() if moves else before.state, taken
        for sequence in sequences:
            self._prepare_for_an_edge(sequence)

    def hand_over(self, sequence: Sequence, work: Work) -> None:
        """Such a decode has read the last state by the time that anything else can write to its slot."""
        if sequence.state is not None and sequence.state != work.state:
            self.states.device.release([sequence.state])
            sequence.state = work.state

    def commit(self, sequence: Sequence, work: Work) -> None:
        """The sequence has its new tokens by now. All but the last of them were drafts."""
        sequence.computed = len(sequence.tokens) - 1 if work.drafts else work.position + len(work.tokens)
        if self.recurrent:
            self._keep_states(sequence, work)
        if not self.reuse:
            return
        keys = sequence.block_keys(sequence.computed, self.block_size)
        for n in range(work.position // self.block_size, sequence.computed // self.block_size):
            self.kv.device.name(int(sequence.blocks[n]), keys[n])
        for position, slot in work.snapshots:
            self._publish(sequence, position, slot)

    def _keep_states(self, sequence: Sequence, work: Work) -> None:
        """Of the states that the step wrote, keeps the last accepted one, and one at a block's edge. None is copied."""
        slots, first = work.slots, work.position + len(work.tokens) - work.drafts
        edge = sequence.computed // self.block_size * self.block_size
        if sequence.latest_slot is not None and edge >= first:
            slots[edge - first], sequence.latest_slot = sequence.latest_slot, slots[edge - first]
            sequence.latest_position = edge
        sequence.state = slots.pop(sequence.computed - first)
        if slots:
            self.states.device.release(slots)

    def discard(self, sequence: Sequence, work: Work) -> None:
        """Releases a sequence whose step failed, with all that the step may have half written."""
        self.states.device.release(work.spares + [slot for _, slot in work.snapshots])
        self.kv.moves.clears += sequence.blocks[work.position // self.block_size :].tolist()
        self.release(sequence)

    def release(self, sequence: Sequence) -> None:
        self.kv.device.release(sequence.blocks)
        if sequence.state is not None:
            self.states.device.release([sequence.state])
        if sequence.latest_slot is not None:
            self._publish(sequence, sequence.latest_position, sequence.latest_slot)
        sequence.blocks, sequence.computed = sequence.blocks[:0], 0
        sequence.state, sequence.latest_slot, sequence.latest_position = None, None, 0

    def _publish(self, sequence: Sequence, position: int, slot: int) -> None:
        if position:
            self.states.device.name(slot, sequence.keys[position // self.block_size - 1])
        self.states.device.release([slot])

    def _snapshot_points(self, sequence: Sequence, parted_at: int) -> set[int]:
        """Where this prompt left the cached KV, where others will, at intervals, and where a repeat would resume."""
        last = sequence.prompt_length - 1
        points = [parted_at, *sequence.branch_points, *range(0, last, SNAPSHOT_INTERVAL), last]
        return {point // self.block_size * self.block_size for point in points}

    def _will_compute(self, other: Sequence, block: int, key: bytes) -> bool:
        return block < len(other.keys) and other.keys[block] == key and other.computed < (block + 1) * self.block_size

    def _blocks_for(self, length: int) -> int:
        return -(-length // self.block_size)

    def _ahead(self, sequence: Sequence, needed: int, spare: int) -> int:
        return max(0, min(self._blocks_for(sequence.most_length) - needed, _GROWTH // self.block_size, spare // 8))
