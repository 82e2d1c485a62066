"""Runs a plan on one rank: moves cache entries, builds the batch, and computes logits."""

import numpy as np
import torch

from vllm_graft.engine.forms import Forms
from vllm_graft.engine.graphs import Graphs, Outcome, Output
from vllm_graft.engine.plan import Plan, Work
from vllm_graft.engine.prefix_cache import Capacity
from vllm_graft.engine.storage import Layout, Storage
from vllm_graft.kernels.attention.paged import PagedAttention
from vllm_graft.kernels.attention.spec import Span
from vllm_graft.kernels.delta.spec import FIXED_SNAPSHOTS, Caches, Run, Walk
from vllm_graft.kernels.upload import Upload
from vllm_graft.models.images import rotary_positions
from vllm_graft.models.interface import Batch, Carry, Model


class Runner:
    def __init__(self, model: Model, forms: Forms, device: torch.device) -> None:
        self.model, self.forms, self.device = model, forms, device
        spec, delta = model.attention[0], model.delta
        block = spec.block_size, spec.kv_heads, spec.head_size
        self.kv_layouts = [Layout((len(model.attention), 2), block, spec.dtype)]
        self.state_layouts = [Layout((delta.count,), *each) for each in delta.cache_shapes(spec.dtype)] if delta else []
        self.state_layouts += [Layout((), (model.carried,), spec.dtype)] if model.carried else []
        self._specs = list(dict.fromkeys(model.attention))
        self._upload = Upload(device)
        self._encoded: dict[bytes, torch.Tensor] = {}

    def allocate(self, capacity: Capacity) -> None:
        where = self.device, self.forms.device.pins_memory
        self.kv = Storage(self.kv_layouts, capacity.blocks, capacity.host_blocks, *where)
        self.states = Storage(self.state_layouts, capacity.states, capacity.host_states, *where)
        self._kv_by_layer = list(self.kv.tensors[0])
        self.graphs = Graphs(self.model, self._batch, self.device, self.kv.scratch, self.states.scratch)

    def run(self, plan: Plan) -> Output:
        self._move(plan)
        snapshots = [(work.state, slot) for work in plan.work if work.decodes for _, slot in work.snapshots]
        if shape := self.graphs.shape_for(plan):
            output = self.graphs.replay(shape, [plan])
            self.states.copy(snapshots)
            return output

        batch = self._batch(plan.work, plan.guesses, self._upload)
        batch.embeddings = self._image_embeddings(plan.work)
        hidden = self.model.forward(batch)
        self.states.copy(snapshots)
        logits = self.model.logits(hidden, batch.logit_rows)  # last, so that rank 0 learns of any rank's failure
        return Output(logits, batch.tokens)

    def run_after(self, plans: list[Plan], outcome: Outcome) -> Output:
        """Queues the decode after one that was replayed. `Scheduler.sequels` makes the plans."""
        self._move(plans[0])
        shape = self.graphs.shape_for(plans[0])
        assert shape
        return self.graphs.replay(shape, plans, outcome)

    def _move(self, plan: Plan) -> None:
        self.kv.apply(plan.kv)
        self.states.apply(plan.states)

    def _batch(self, work: list[Work], guesses: int, upload: Upload) -> Batch:
        tokens: list[int] = []
        logit_rows: list[int] = []
        spans, positions = [], []
        for item in work:
            row, count = len(tokens), len(item.tokens)
            tokens += item.tokens
            spans.append(Span(row, count, item.position + count, item.blocks))
            logit_rows += range(row + count - item.logits, row + count)
            positions.append(rotary_positions(item.position, count, item.rotary_shift, item.images))
        token_ids, position_ids, logit_ids = upload(tokens, np.concatenate(positions, axis=1), logit_rows)
        attention = PagedAttention(spans, self._specs, self.forms, upload)
        batch = Batch(token_ids, position_ids, logit_ids, attention, self._kv_by_layer)

        if delta := self.model.delta:
            walks = [Walk(item.first_state, item.slots) for item in work if item.decodes]
            runs = [
                Run(len(item.tokens), item.state, [(at - item.position, slot) for at, slot in item.snapshots])
                for item in work[len(walks) :]
            ]
            batch.recurrence = self.forms.ops.recurrence(walks, runs, delta, Caches(*self.states.tensors[:2]), upload)
        if self.model.carried:
            batch.carry = self._carry(work, spans, upload)
        for ahead in range(1, guesses + 1):
            singles = [Span(row, 1, item.position + ahead, item.blocks) for row, item in enumerate(work)]
            batch.guesses.append(PagedAttention(singles, self._specs, self.forms, upload))
        return batch

    def _carry(self, work: list[Work], spans: list[Span], upload: Upload) -> Carry:
        previous, saves = np.arange(spans[-1].row + spans[-1].count) + len(work) - 1, []
        for number, (item, span) in enumerate(zip(work, spans)):
            previous[span.row] = number
            inner = enumerate(item.spares, item.position + 1) if item.decodes else item.snapshots
            saves += [(span.row + at - item.position - 1, slot) for at, slot in [*inner, (span.length, item.state)]]
        if upload.fixed and not work[0].decodes:
            saves += [(0, self.states.scratch)] * (FIXED_SNAPSHOTS - len(work[0].snapshots))
        return Carry._make(
            [self.states.tensors[2], *upload([item.first_state for item in work], previous, *zip(*saves))]
        )

    def _image_embeddings(self, work: list[Work]) -> list[tuple[int, torch.Tensor]]:
        """Each piece of an image in this step, with its first row. An image left half read is kept for one step."""
        earlier, self._encoded, pieces, row = self._encoded, {}, [], 0
        for item in work:
            start, end = item.position, item.position + len(item.tokens)
            for image in item.images:
                assert self.model.vision
                whole = self.model.vision.encode(image, self.forms) if image.pixels else earlier[image.digest]
                first = max(start, image.start)
                pieces.append((row + first - start, whole[first - image.start : end - image.start]))
                if image.stop > end:
                    self._encoded[image.digest] = whole
            row += len(item.tokens)
        return pieces
