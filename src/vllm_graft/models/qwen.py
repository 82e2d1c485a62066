"""Qwen3.5 and Qwen3.6, dense and MoE. The residual stream is float32, whatever the weights are."""

import torch
from tqdm import tqdm

from vllm_graft.kernels.delta.spec import Layers
from vllm_graft.kernels.ops import Ops
from vllm_graft.kernels.pointwise import rotary_table
from vllm_graft.models.checkpoint import Checkpoint
from vllm_graft.models.interface import Batch, Vision
from vllm_graft.models.qwen_config import Text
from vllm_graft.models.qwen_draft import PREFIX, DraftHead
from vllm_graft.models.qwen_layers import GatedAttention, GatedDeltaNet, Layer, Step, norm_weight
from vllm_graft.models.words import Words


class Qwen:
    def __init__(
        self, weights: Checkpoint, config: Text, block_size: int, vision: Vision | None, ops: Ops, drafts: bool
    ) -> None:
        name = "model.language_model" if weights.has("model.language_model.") else "model"
        self.vision, self.ops, self.eps, kinds = vision, ops, config.rms_norm_eps, config.layer_types
        self.words = Words(weights, f"{name}.embed_tokens.weight", config, ops)
        self.norm = norm_weight(weights, f"{name}.norm", config.hidden_size)
        self.layers = [
            Layer(weights, f"{name}.layers.{index}", config, kind, kinds[:index].count(kind), block_size, ops)
            for index, kind in enumerate(tqdm(kinds, "Loading layers", disable=weights.rank > 0))
        ]

        mixers = [layer.mixer for layer in self.layers]
        self.attention = [mixer.spec for mixer in mixers if isinstance(mixer, GatedAttention)]
        self.delta, self.draft_head, self.carried = None, None, 0
        if small := [mixer.small_weights for mixer in mixers if isinstance(mixer, GatedDeltaNet)]:
            taps, time_bias, log_rate = map(torch.stack, zip(*small))
            sizes = config.linear_key_head_dim, config.linear_value_head_dim
            self.delta = Layers(taps, time_bias, log_rate, *sizes, self.eps)
        if drafts and self.delta and weights.has(PREFIX):
            self.draft_head = DraftHead(weights, config, len(self.attention), block_size, self.words, self.norm)
            self.attention, self.carried = [*self.attention, self.draft_head.attention.spec], config.hidden_size

        # Interleaved M-RoPE: frequencies take turns to follow time, row and column, until a section is used up.
        pairs = torch.arange(int(config.head_dim * config.partial_rotary_factor) // 2)
        self.frequencies = (1 / config.rope_theta ** (pairs / len(pairs))).to(weights.device)
        self.axes = (pairs % 3 * (pairs // 3 < torch.tensor(config.mrope_section)[pairs % 3])).to(weights.device)

    def drop_draft_head(self) -> None:
        self.attention, self.draft_head, self.carried = self.attention[:-1], None, 0

    def forward(self, batch: Batch) -> torch.Tensor:
        angles = batch.positions.T.index_select(1, self.axes) * self.frequencies
        step = Step(self.ops, batch, batch.attention, rotary_table(angles.cos(), angles.sin()))
        if self.draft_head and batch.guesses:
            self.draft_head.guess(step)
        embedded = self.words.embed(batch.tokens)
        for row, embeddings in batch.embeddings:
            embedded[row : row + len(embeddings)] = embeddings
        stream, addend = self.ops.residual(embedded, self.eps, self.ops.linear), None
        for layer in self.layers:
            addend = layer(addend, stream, step)
        x = stream.normed(addend)
        if self.draft_head:
            self.draft_head.remember(embedded, x, step)
        return x

    def logits(self, hidden: torch.Tensor, rows: torch.Tensor) -> torch.Tensor | None:
        return self.words.logits(hidden.index_select(0, rows).mul_(self.norm))
