"""Chooses what each step computes: decodes first, then chunks of prompts, then new sequences."""

import bisect
from dataclasses import dataclass
from operator import attrgetter

from msgspec.structs import replace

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
        may_admit = self.waiting and len(self.running) < self.most_sequences
        return not may_admit and all(sequence.remaining == 1 for sequence in self.running)

    def schedule(self) -> Step | None:
        """The next step, which must be followed by `succeeded` or `failed`. None if nothing is left."""
        counts = self._suspect() or self._batch()
        if not counts:
            return None
        sequences = sorted(counts, key=lambda sequence: counts[sequence] > 1)
        drafts = self._drafts(sequences) or [[]] * len(sequences)
        work = [self._work(sequence, counts[sequence], some) for sequence, some in zip(sequences, drafts)]
        self.cache.assign_states(sequences, work)
        return Step(Plan(work, self.cache.kv.moves, self.cache.states.moves), sequences)

    def sequels(self, step: Step) -> list[Plan]:
        """Plans the decode after one that is still under way, once for each number of its drafts that may be accepted.

        The first tokens are left open. There is none where more is unknown: several sequences' drafts, or a copy's.
        """
        sequences, drafted = step.sequences, step.plan.work[0].drafts
        if sequences != self.running or not self.only_decodes or (drafted and len(sequences) > 1):
            return []
        self.settle(step.plan, True)
        moving = [self.cache.must_keep_states(work) for work in step.plan.work]
        drafts = self._drafts(sequences, 1 + drafted, sum(moving))
        if drafts is None:
            return []
        work = [
            Work(
                [0, *some], last.position + 1, sequence.blocks, 1 + len(some), len(some), rotary_shift=last.rotary_shift
            )
            for sequence, last, some in zip(sequences, step.plan.work, drafts)
        ]
        self.cache.assign_states_after(sequences, step.plan.work, work, moving)
        others = [
            [replace(work[0], position=work[0].position + accepted, source=slot)]
            for accepted, slot in enumerate(step.plan.work[0].slots[1:], 1)
        ]
        return [Plan(each, self.cache.kv.moves, self.cache.states.moves) for each in [work, *others]]

    def go_on(self, step: Step, sequels: list[Plan]) -> Step:
        """After `step` has succeeded: the sequel that the device has taken."""
        plan = sequels[max(0, step.sequences[0].computed - sequels[0].work[0].position) if len(sequels) > 1 else 0]
        for sequence, work in zip(step.sequences, plan.work):
            self.cache.hand_over(sequence, work)
        return Step(plan, step.sequences)

    def abandon(self, step: Step, sequels: list[Plan]) -> None:
        """For the sequels of a step that has failed."""
        for before, work in zip(step.plan.work, sequels[0].work if sequels else ()):
            self.cache.states.device.release(work.spares + [work.state] * (work.state != before.state))

    def succeeded(self, step: Step) -> None:
        self.settle(step.plan, True)
        for sequence, work in self._release_ended(step):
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
        self.settle(step.plan, False)
        hopeless = []
        for sequence, work in self._release_ended(step):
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

    def _release_ended(self, step: Step) -> list[tuple[Sequence, Work]]:
        """A sequence can end while a step of it is under way. Frees what that step held for it; returns the others."""
        running = []
        for sequence, work in zip(step.sequences, step.plan.work):
            if len(sequence.blocks):
                running.append((sequence, work))
            else:
                self.cache.states.device.release(work.spares)
        return running

    def settle(self, plan: Plan, moved: bool) -> None:
        """Notes whether a plan's moves have been made, unless that has been done."""
        if plan.kv is self.cache.kv.moves:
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

    def _drafts(self, sequences: list[Sequence], pending: int = 0, slots: int = 0) -> list[list[int]] | None:
        """Equally many for each, and only if all of them decode. They follow up to `pending` tokens that are not yet
        known, and leave so many state slots free. None if there is no room for them."""
        most = min(self.most_drafts, most_drafts_for(len(sequences)), self.most_tokens // len(sequences) - 1)
        if self.cache.recurrent:
            most = min(most, (self.cache.spare_states - slots) // len(sequences))
        if (most := min(most, *(sequence.room_for_drafts - pending for sequence in sequences))) < 0:
            return None
        wanted = [sequence.drafter.propose(most) if most and sequence.drafter else [] for sequence in sequences]
        count = max(map(len, wanted))
        if pending and any(set(drafts) - {GUESS} for drafts in wanted):
            return None
        if not all(self.cache.grow(sequence, pending + count) for sequence in sequences):
            return None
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
