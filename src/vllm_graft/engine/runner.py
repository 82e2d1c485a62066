"""Runs a plan on one rank: moves cache entries, builds the batch, and computes logits."""

import numpy as np
import torch

from vllm_graft.engine.forms import Forms
from vllm_graft.engine.plan import Plan, Work
from vllm_graft.engine.prefix_cache import Capacity
from vllm_graft.engine.storage import Layout, Storage
from vllm_graft.kernels.attention.paged import PagedAttention
from vllm_graft.kernels.attention.spec import Span
from vllm_graft.kernels.recurrence import Recurrence, Run
from vllm_graft.kernels.upload import FixedUpload, Upload
from vllm_graft.models.images import rotary_positions
from vllm_graft.models.interface import Batch, Model

_GRAPH_SIZES = (1, 2, 4, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256)


class Runner:
    def __init__(self, model: Model, forms: Forms, device: torch.device) -> None:
        self.model, self.forms, self.device = model, forms, device
        spec = model.attention[0]
        self.kv_layouts = [
            Layout((len(model.attention), 2), (spec.block_size, spec.kv_heads, spec.head_size), spec.dtype)
        ]
        recurrent = model.recurrent
        self.state_layouts = [Layout((recurrent.layers,), *tensor) for tensor in recurrent.tensors] if recurrent else []
        self._specs = list(dict.fromkeys(model.attention))
        self._upload, self._fixed_upload = Upload(device), FixedUpload(device)
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, Batch, torch.Tensor | None]] = {}
        self._encoded: dict[bytes, torch.Tensor] = {}

    def allocate(self, capacity: Capacity) -> None:
        self.kv = Storage(self.kv_layouts, capacity.blocks, capacity.host_blocks, self.device)
        self.states = Storage(self.state_layouts, capacity.states, capacity.host_states, self.device)
        self._kv_by_layer = list(self.kv.tensors[0])
        self._states_by_layer = list(zip(*self.states.tensors))

    def run(self, plan: Plan) -> torch.Tensor | None:
        """The logits that the plan's work asks for, on rank 0."""
        self.kv.apply(plan.kv)
        self.states.apply(plan.states)
        size = next((size for size in _GRAPH_SIZES if size >= len(plan.work)), 0)
        singles = [work for work in plan.work if len(work.tokens) == 1]
        snapshots = [(work.state, slot) for work in singles for _, slot in work.snapshots]
        if size in self._graphs and len(singles) == len(plan.work) and not any(work.images for work in singles):
            graph, _, logits = self._graphs[size]
            self._fixed_batch(plan.work, size)
            graph.replay()
            self.states.copy(snapshots)
            return None if logits is None else logits[: len(plan.work)]

        batch = self._batch(plan.work, self._upload)
        batch.embeddings = self._image_embeddings(plan.work)
        hidden = self.model.forward(batch)
        self.states.copy(snapshots)
        return self.model.logits(hidden, batch.logit_rows)  # last, so that rank 0 learns of any rank's failure

    def capture(self, most_sequences: int, most_length: int) -> int:
        """Records a CUDA graph of a decode step for each batch size, good at any context length."""
        sizes = [size for size, smaller in zip(_GRAPH_SIZES, (0, *_GRAPH_SIZES)) if smaller < most_sequences]
        self._fixed_batch([self._padding(most_length)] * sizes[-1], sizes[-1])  # sizes the buffers
        memory = torch.cuda.graph_pool_handle()
        for size in reversed(sizes):
            batch, graph = self._fixed_batch([], size), torch.cuda.CUDAGraph()
            self.model.logits(self.model.forward(batch), batch.logit_rows)
            with torch.cuda.graph(graph, pool=memory):
                logits = self.model.logits(self.model.forward(batch), batch.logit_rows)
            self._graphs[size] = graph, batch, logits
        return len(sizes)

    def _padding(self, length: int) -> Work:
        blocks = np.full(-(-length // self._specs[0].block_size), self.kv.scratch)
        return Work([0], length - 1, blocks, state=self.states.scratch)

    def _fixed_batch(self, work: list[Work], size: int) -> Batch:
        self._fixed_upload.rewind()
        return self._batch(work + [self._padding(1)] * (size - len(work)), self._fixed_upload)

    def _batch(self, work: list[Work], upload: Upload) -> Batch:
        tokens: list[int] = []
        logit_rows: list[int] = []
        spans, runs, positions = [], [], []
        for item in work:
            row, count = len(tokens), len(item.tokens)
            tokens += item.tokens
            spans.append(Span(row, count, item.position + count, item.blocks))
            runs.append(Run(count, item.state, [(at - item.position, slot) for at, slot in item.snapshots]))
            logit_rows += range(row + count - item.logits, row + count)
            positions.append(rotary_positions(item.position, count, item.rotary_shift, item.images))
        token_ids, position_ids, logit_ids = upload(tokens, np.concatenate(positions, axis=1), logit_rows)
        return Batch(
            tokens=token_ids,
            positions=position_ids,
            logit_rows=logit_ids,
            attention=PagedAttention(spans, self._specs, self.forms, upload),
            kv=self._kv_by_layer,
            recurrence=Recurrence(runs, self.model.recurrent.conv_width, upload) if self.model.recurrent else None,
            states=self._states_by_layer,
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
