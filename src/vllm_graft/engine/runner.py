"""Runs a plan on one rank: moves cache entries, builds the batch, and computes logits."""

from typing import NamedTuple

import numpy as np
import torch

from vllm_graft.engine.forms import Forms
from vllm_graft.engine.plan import Plan, Work
from vllm_graft.engine.prefix_cache import Capacity
from vllm_graft.engine.scheduler import most_drafts_for
from vllm_graft.engine.storage import Layout, Storage
from vllm_graft.kernels.attention.paged import PagedAttention
from vllm_graft.kernels.attention.spec import Span
from vllm_graft.kernels.delta.spec import Caches, Run, Walk
from vllm_graft.kernels.upload import FixedUpload, Upload
from vllm_graft.models.images import rotary_positions
from vllm_graft.models.interface import Batch, Carry, Model

_GRAPH_SIZES = (1, 2, 4, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256)


class Output(NamedTuple):
    logits: torch.Tensor | None  # those that the plan's work asks for, on rank 0
    tokens: torch.Tensor  # the step's own, with the guesses filled in
    replayed: bool = False  # from a graph, whose next replay overwrites both


class Outcome(NamedTuple):
    """Of a decode step, while only the device knows it."""

    tokens: torch.Tensor  # each sequence's last new one
    accepted: torch.Tensor | None  # [1]: how many drafts, if the only sequence had any


class _Shape(NamedTuple):
    """Of a decode step that a graph can replay."""

    sequences: int
    drafts: int
    guesses: int


class Runner:
    def __init__(self, model: Model, forms: Forms, device: torch.device) -> None:
        self.model, self.forms, self.device = model, forms, device
        spec, delta = model.attention[0], model.delta
        block = spec.block_size, spec.kv_heads, spec.head_size
        self.kv_layouts = [Layout((len(model.attention), 2), block, spec.dtype)]
        self.state_layouts = [Layout((delta.count,), *each) for each in delta.cache_shapes(spec.dtype)] if delta else []
        self.state_layouts += [Layout((), (model.carried,), spec.dtype)] if model.carried else []
        self._specs = list(dict.fromkeys(model.attention))
        self._upload, self._fixed_upload = Upload(device), FixedUpload(device)
        self._graphs: dict[_Shape, tuple[torch.cuda.CUDAGraph, Batch, torch.Tensor | None]] = {}
        self._encoded: dict[bytes, torch.Tensor] = {}

    def allocate(self, capacity: Capacity) -> None:
        where = self.device, self.forms.device.pins_memory
        self.kv = Storage(self.kv_layouts, capacity.blocks, capacity.host_blocks, *where)
        self.states = Storage(self.state_layouts, capacity.states, capacity.host_states, *where)
        self._kv_by_layer = list(self.kv.tensors[0])

    def run(self, plan: Plan) -> Output:
        self.kv.apply(plan.kv)
        self.states.apply(plan.states)
        snapshots = [(work.state, slot) for work in plan.work if work.decodes for _, slot in work.snapshots]
        if shape := self._graph_for(plan):
            self._fixed_batch(plan.work, shape)
            self._fixed_upload.send()
            output = self._replay(shape, len(plan.work))
            self.states.copy(snapshots)
            return output

        batch = self._batch(plan.work, plan.guesses, self._upload)
        batch.embeddings = self._image_embeddings(plan.work)
        hidden = self.model.forward(batch)
        self.states.copy(snapshots)
        logits = self.model.logits(hidden, batch.logit_rows)  # last, so that rank 0 learns of any rank's failure
        return Output(logits, batch.tokens)

    def run_after(self, plans: list[Plan], outcome: Outcome) -> Output:
        """Queues the step after a replay. It has a plan for each number of accepted drafts, less the first tokens."""
        shape, sequences = self._graph_for(plans[0]), len(plans[0].work)
        assert shape
        self.kv.apply(plans[0].kv)
        self.states.apply(plans[0].states)
        for number, plan in enumerate(plans):
            batch = self._fixed_batch(plan.work, shape, another_version=number > 0)
        self._fixed_upload.send(outcome.accepted)
        torch.clamp(outcome.tokens, min=0, out=batch.tokens[:: 1 + shape.drafts][:sequences])
        return self._replay(shape, sequences)

    def _replay(self, shape: _Shape, sequences: int) -> Output:
        (graph, batch, logits), rows = self._graphs[shape], sequences * (1 + shape.drafts)
        graph.replay()
        return Output(None if logits is None else logits[:rows], batch.tokens[:rows], replayed=True)

    def capture(self, most_sequences: int, most_drafts: int, most_length: int) -> int:
        """Records a CUDA graph for each shape of decode step, good at any context length."""
        shapes = [
            _Shape(size, drafts, guesses)
            for size, smaller in zip(_GRAPH_SIZES, (0, *_GRAPH_SIZES))
            for drafts in range(1 + min(most_drafts, most_drafts_for(size), most_length - 1))
            for guesses in {0, drafts if self.model.carried else 0}
            if smaller < most_sequences
        ]
        for shape in shapes:  # sizes the buffers
            self._fixed_batch([self._padding(most_length, shape.drafts)] * shape.sequences, shape)
        self._fixed_upload.freeze()
        memory = torch.cuda.graph_pool_handle()
        for shape in reversed(shapes):
            batch, graph = self._fixed_batch([], shape), torch.cuda.CUDAGraph()
            self._fixed_upload.send()
            self.model.logits(self.model.forward(batch), batch.logit_rows)
            with torch.cuda.graph(graph, pool=memory):
                logits = self.model.logits(self.model.forward(batch), batch.logit_rows)
            self._graphs[shape] = graph, batch, logits
        return len(shapes)

    def _graph_for(self, plan: Plan) -> _Shape | None:
        if not self._graphs or not all(work.decodes and not work.images for work in plan.work):
            return None
        size = next((size for size in _GRAPH_SIZES if size >= len(plan.work)), 0)
        shape = _Shape(size, plan.work[0].drafts, plan.guesses)
        return shape if shape in self._graphs else None

    def _padding(self, length: int, drafts: int) -> Work:
        blocks, slot = np.full(-(-length // self._specs[0].block_size), self.kv.scratch), self.states.scratch
        return Work([0] * (1 + drafts), length - 1 - drafts, blocks, 1 + drafts, drafts, slot, spares=[slot] * drafts)

    def _fixed_batch(self, work: list[Work], shape: _Shape, another_version: bool = False) -> Batch:
        self._fixed_upload.begin(another_version)
        padding = [self._padding(1 + shape.drafts, shape.drafts)] if len(work) < shape.sequences else []
        return self._batch(work + padding * (shape.sequences - len(work)), shape.guesses, self._fixed_upload)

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
        indices = upload([item.first_state for item in work], previous, *zip(*saves))
        openings = [span.row for span in spans if span.position == 0 and not isinstance(upload, FixedUpload)]
        return Carry._make([self.states.tensors[2], *indices, openings])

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
