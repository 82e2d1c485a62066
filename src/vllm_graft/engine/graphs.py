"""CUDA graphs for the steps that launches would bound: decodes, and one short prompt. Each is good at any context.

A step is padded to its graph's shape with sequences that use the caches' scratch places.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from vllm_graft.engine.plan import Plan, Work
from vllm_graft.engine.scheduler import most_drafts_for
from vllm_graft.kernels.delta.spec import FIXED_SNAPSHOTS
from vllm_graft.kernels.upload import FixedUpload, Upload
from vllm_graft.models.interface import Batch, Model

_SEQUENCES = (1, 2, 4, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256)
PROMPT_ROWS = (16, 32, 64, 128, 192, 288, 384, 512)  # with more, a large model's arithmetic outlasts its launches
_SHORTEST = 2  # tokens of a prompt, or of its padding; one would be a decode


class Output(NamedTuple):
    logits: torch.Tensor | None  # those that the plan's work asks for, on rank 0
    tokens: torch.Tensor  # a decode's own, with the guesses filled in
    replayed: bool = False  # from a graph, whose next replay overwrites both


class Outcome(NamedTuple):
    """Of a decode step, while only the device knows it."""

    tokens: torch.Tensor  # each sequence's last new one
    accepted: torch.Tensor | None  # [1]: how many drafts, if the only sequence had any


class Shape(NamedTuple):
    sequences: int
    drafts: int = 0
    guesses: int = 0
    prompt_rows: int = 0  # 0 for a decode


class Graphs:
    def __init__(
        self,
        model: Model,
        build: Callable[[list[Work], int, Upload], Batch],
        device: torch.device,
        block: int,
        slot: int,
    ) -> None:
        """`block` and `slot` are the scratch places."""
        self.model, self.build, self.block, self.slot = model, build, block, slot
        self.recorded: dict[Shape, tuple[torch.cuda.CUDAGraph, Batch, torch.Tensor | None]] = {}
        self._upload = FixedUpload(device)

    def capture(self, most_sequences: int, most_drafts: int, most_length: int, most_tokens: int) -> int:
        shapes = [
            Shape(size, drafts, guesses)
            for size, smaller in zip(_SEQUENCES, (0, *_SEQUENCES))
            for drafts in range(1 + min(most_drafts, most_drafts_for(size), most_length - 1))
            for guesses in {0, drafts if self.model.carried else 0}
            if smaller < most_sequences
        ]
        shapes += [Shape(1, prompt_rows=rows) for rows in PROMPT_ROWS if rows <= min(most_length, most_tokens)]
        for shape in shapes:  # sizes the buffers
            self._batch(self._blank(shape, most_length), shape)
        self._upload.freeze()
        memory = torch.cuda.graph_pool_handle()
        for shape in reversed(shapes):
            batch, graph = self._batch(self._blank(shape), shape), torch.cuda.CUDAGraph()
            self._upload.send()
            self.model.logits(self.model.forward(batch), batch.logit_rows)
            with torch.cuda.graph(graph, pool=memory):
                logits = self.model.logits(self.model.forward(batch), batch.logit_rows)
            self.recorded[shape] = graph, batch, logits
        return len(shapes)

    def shape_for(self, plan: Plan) -> Shape | None:
        if not self.recorded or any(work.images for work in plan.work):
            return None
        first, *others = plan.work
        if all(work.decodes for work in plan.work):
            shape = Shape(next((size for size in _SEQUENCES if size > len(others)), 0), first.drafts, plan.guesses)
        elif not others and first.logits == 1 and len(first.snapshots) <= FIXED_SNAPSHOTS:
            shape = Shape(1, prompt_rows=next((n for n in PROMPT_ROWS if n >= len(first.tokens) + _SHORTEST), -1))
        else:
            return None
        return shape if shape in self.recorded else None

    def replay(self, shape: Shape, plans: list[Plan], outcome: Outcome | None = None) -> Output:
        """After an outcome there is a plan for each number of accepted drafts, less the first tokens."""
        (graph, batch, logits), rows = self.recorded[shape], len(plans[0].work) * (1 + shape.drafts)
        for number, plan in enumerate(plans):
            self._batch(plan.work, shape, another_version=number > 0)
        self._upload.send(outcome.accepted if outcome else None)
        if outcome:
            torch.clamp(outcome.tokens, min=0, out=batch.tokens[: rows : 1 + shape.drafts])
        graph.replay()
        return Output(None if logits is None else logits[:rows], batch.tokens[:rows], replayed=True)

    def _batch(self, work: list[Work], shape: Shape, another_version: bool = False) -> Batch:
        self._upload.begin(another_version)
        if shape.prompt_rows:
            work = [*work, self._padding(shape.prompt_rows - len(work[0].tokens), logits=0)]
        elif len(work) < shape.sequences:
            work = work + self._blank(shape)[len(work) :]
        return self.build(work, shape.guesses, self._upload)

    def _blank(self, shape: Shape, length: int = 0) -> list[Work]:
        if shape.prompt_rows:
            work = self._padding(_SHORTEST, length, logits=1)
            work.snapshots = [(work.position + 1, self.slot)] * FIXED_SNAPSHOTS
            return [work]
        work = self._padding(1 + shape.drafts, length, logits=1 + shape.drafts)
        work.drafts, work.spares = shape.drafts, [self.slot] * shape.drafts
        return [work] * shape.sequences

    def _padding(self, count: int, length: int = 0, *, logits: int) -> Work:
        length = max(length, count)
        blocks = np.full(-(-length // self.model.attention[0].block_size), self.block)
        return Work([0] * count, length - count, blocks, logits, state=self.slot)
