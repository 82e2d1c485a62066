"""Chooses what each step computes: decodes first, then chunks of prompts, then new sequences."""

import bisect
from dataclasses import dataclass
from operator import attrgetter

from vllm_graft.engine.plan import Plan, Work
from vllm_graft.engine.prefix_cache import PrefixCache
from vllm_graft.engine.sequence import Sequence
from vllm_graft.models.interface import GUESS

SCORED_ROWS = 256  # prompt tokens a step whose logits are computed; each is as wide as the vocabulary
DRAFTED_ROWS = 16  # tokens in a step that has drafts; a larger batch uses the weights well without them
_SMALLEST_RETRY = 64  # tokens


def most_drafts_for(sequences: int) -> int:
    """A batch counts as the next power of two, to which a graph pads it."""
    return max(0, (DRAFTED_ROWS >> (sequences - 1).bit_length()) - 1)


@dataclass
class Step:
    plan: Plan
    sequences: list[Sequence]  # one for each of the plan's work items


class Scheduler:
    def __init__(self, cache: PrefixCache, most_sequences: int, most_tokens: int, most_drafts: int) -> None:
        self.cache, self.most_sequences, self.most_tokens = cache, most_sequences, most_tokens
        self.most_drafts = most_drafts
        self.waiting: list[Sequence] = []
        self.running: list[Sequence] = []
        self.preemptions = self.drafted = self.accepted = 0
        self._encoded: set[bytes] = set()  # images that the last step left half read, and that the ranks still have

    def add(self, sequence: Sequence) -> None:
        bisect.insort(self.waiting, sequence, key=attrgetter("order"))

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.running:
            self.running.remove(sequence)
            self.cache.release(sequence)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)

    @property
    def only_decodes(self) -> bool:
        return not self.waiting and all(sequence.remaining == 1 for sequence in self.running)

    def schedule(self) -> Step | None:
        """The next step, which must be followed by `succeeded` or `failed`. None if nothing is left."""
        counts = self._suspect() or self._batch()
        if not counts:
            return None
        sequences = sorted(counts, key=lambda sequence: counts[sequence] > 1)
        drafts = self._drafts(sequences)
        work = [self._work(sequence, counts[sequence], some) for sequence, some in zip(sequences, drafts)]
        self.cache.assign_states(sequences, work)
        return Step(Plan(work, self.cache.kv.moves, self.cache.states.moves), sequences)

    def succeeded(self, step: Step) -> None:
        self._settle(True)
        for sequence, work in zip(step.sequences, step.plan.work):
            self.cache.commit(sequence, work)
            if work.drafts and sequence.drafter:
                sequence.drafter.learn(work.tokens[1:], accepted := max(0, sequence.computed - work.position - 1))
                self.drafted, self.accepted = self.drafted + work.drafts, self.accepted + accepted
            if sequence.computed >= sequence.alone_until:
                sequence.alone_until = 0
            if sequence.scored is not None:
                sequence.scored = max(sequence.scored, sequence.computed)
            self._encoded.update(image.digest for image in work.images if image.stop > sequence.computed)

    def failed(self, step: Step) -> list[Sequence]:
        """Queues a failed step's sequences to run again, alone and in smaller chunks. Returns those given up on."""
        self._settle(False)
        hopeless = []
        for sequence, work in zip(step.sequences, step.plan.work):
            self.running.remove(sequence)
            self.cache.discard(sequence, work)
            if len(step.sequences) == 1 and len(work.tokens) > _SMALLEST_RETRY:
                sequence.most_tokens = max(_SMALLEST_RETRY, len(work.tokens) // 4)
            elif len(step.sequences) == 1 and sequence.alone_until:
                hopeless.append(sequence)
                continue
            sequence.alone_until = work.position + len(work.tokens) - work.drafts
            self.add(sequence)
        return hopeless

    def _settle(self, moved: bool) -> None:
        self.cache.kv.settle(moved)
        self.cache.states.settle(moved)
        self._encoded.clear()

    def _suspect(self) -> dict[Sequence, int]:
        suspect = next((sequence for sequence in self.running if sequence.alone_until), None)
        if suspect is None and self.waiting and self.waiting[0].alone_until:
            suspect = self._admit()
        if suspect is None or not self._make_room(suspect):
            return {}
        return {suspect: self._chunk(suspect, self.most_tokens, SCORED_ROWS)}

    def _batch(self) -> dict[Sequence, int]:
        preemptions = self.preemptions
        for sequence in list(self.running):
            if len(sequence.blocks):  # not preempted for an earlier one
                self._make_room(sequence)

        counts: dict[Sequence, int] = {}
        tokens, scored_rows = self.most_tokens, SCORED_ROWS
        queue = sorted(self.running, key=lambda sequence: sequence.remaining > 1)[::-1]
        while tokens and scored_rows:
            may_admit = self.waiting and not self.waiting[0].alone_until and self.preemptions == preemptions
            chosen = queue.pop() if queue else self._admit() if may_admit else None
            if chosen is None:
                break
            counts[chosen] = self._chunk(chosen, tokens, scored_rows)
            tokens -= counts[chosen]
            scored_rows -= counts[chosen] if chosen.wants_scores else 0
        return counts

    def _chunk(self, sequence: Sequence, tokens: int, scored_rows: int) -> int:
        return min(
            sequence.remaining, tokens, sequence.most_tokens or tokens, scored_rows if sequence.wants_scores else tokens
        )

    def _admit(self) -> Sequence | None:
        if len(self.running) == self.most_sequences or not self.cache.admit(self.waiting[0], self.running):
            return None
        bisect.insort(self.running, sequence := self.waiting.pop(0), key=attrgetter("order"))
        return sequence

    def _make_room(self, sequence: Sequence) -> bool:
        """Preempts from the back until the sequence has its blocks. False if that reached the sequence itself."""
        while not self.cache.grow(sequence):
            self.remove(last := self.running[-1])
            self.add(last)
            self.preemptions += 1
            if last is sequence:
                return False
        return True

    def _drafts(self, sequences: list[Sequence]) -> list[list[int]]:
        """Equally many for each, and only if all of them decode."""
        most = min(self.most_drafts, most_drafts_for(len(sequences)), self.most_tokens // len(sequences) - 1)
        if self.cache.recurrent:
            most = min(most, self.cache.spare_states // len(sequences))
        most = min(most, *(sequence.room_for_drafts for sequence in sequences))
        wanted = [sequence.drafter.propose(most) if most > 0 and sequence.drafter else [] for sequence in sequences]
        count = max(map(len, wanted))
        if not count or not all(self.cache.grow(sequence, count) for sequence in sequences):
            return [[] for _ in sequences]
        filler = GUESS if any(GUESS in drafts for drafts in wanted) else 0
        return [drafts + [filler] * (count - len(drafts)) for drafts in wanted]

    def _work(self, sequence: Sequence, count: int, drafts: list[int]) -> Work:
        start, end = sequence.computed, sequence.computed + count
        images = [image for image in sequence.images if image.start < end and image.stop > start]
        return Work(
            tokens=sequence.tokens[start:end] + drafts,
            position=start,
            blocks=sequence.blocks,
            logits=count if sequence.wants_scores else 1 + len(drafts),
            drafts=len(drafts),
            images=[image.without_pixels() if image.digest in self._encoded else image for image in images],
            rotary_shift=sum(image.rotary_shift for image in sequence.images if image.stop <= start),
        )
