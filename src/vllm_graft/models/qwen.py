"""Qwen3.5 and Qwen3.6, dense and MoE. The residual stream is float32, whatever the weights are."""

import torch
import torch.nn.functional as F
from tqdm import tqdm
from vllm.distributed import tensor_model_parallel_all_reduce as all_reduce
from vllm.distributed import tensor_model_parallel_gather as gather

from vllm_graft.kernels.ops import Ops
from vllm_graft.kernels.pointwise import rotary_table
from vllm_graft.models.checkpoint import Checkpoint
from vllm_graft.models.interface import Batch, Recurrent, Vision
from vllm_graft.models.qwen_config import Text
from vllm_graft.models.qwen_layers import DenseMlp, GatedAttention, GatedDeltaNet, SparseMlp, norm_weight


class Layer:
    def __init__(self, weights: Checkpoint, name: str, config: Text, index: int, block_size: int) -> None:
        kind = config.layer_types[index]
        number = config.layer_types[:index].count(kind)
        self.mixer: GatedAttention | GatedDeltaNet
        if kind == "full_attention":
            self.mixer = GatedAttention(weights, f"{name}.self_attn", config, number, block_size)
        else:
            self.mixer = GatedDeltaNet(weights, f"{name}.linear_attn", config, number)
        self.mlp = (SparseMlp if config.num_experts else DenseMlp)(weights, f"{name}.mlp", config)
        self.mixer_norm = norm_weight(weights, f"{name}.input_layernorm", config.hidden_size)
        self.mlp_norm = norm_weight(weights, f"{name}.post_attention_layernorm", config.hidden_size)
        self.eps, self.dtype = config.rms_norm_eps, weights.dtype

    def __call__(
        self, ops: Ops, residual: torch.Tensor, batch: Batch, rotary: tuple[torch.Tensor, torch.Tensor]
    ) -> None:
        residual += all_reduce(
            self.mixer(ops, ops.normed(residual, self.mixer_norm, self.eps, self.dtype), batch, rotary)
        )
        residual += all_reduce(self.mlp(ops, ops.normed(residual, self.mlp_norm, self.eps, self.dtype)))


class Qwen:
    def __init__(self, weights: Checkpoint, config: Text, block_size: int, vision: Vision | None, ops: Ops) -> None:
        name = "model.language_model" if weights.has("model.language_model.") else "model"
        self.config, self.vision, self.ops, self.sharded = config, vision, ops, weights.ranks > 1
        self.words = weights.share(-(-config.vocab_size // weights.ranks) * weights.ranks, "tokens")
        self.embedding = self._read_words(weights, f"{name}.embed_tokens.weight")
        self.head = self.embedding if config.tie_word_embeddings else self._read_words(weights, "lm_head.weight")
        self.norm = norm_weight(weights, f"{name}.norm", config.hidden_size)
        indices = tqdm(range(len(config.layer_types)), "Loading layers", disable=weights.rank > 0)
        self.layers = [Layer(weights, f"{name}.layers.{index}", config, index, block_size) for index in indices]

        mixers = [layer.mixer for layer in self.layers]
        self.attention = [mixer.spec for mixer in mixers if isinstance(mixer, GatedAttention)]
        states = [mixer.state for mixer in mixers if isinstance(mixer, GatedDeltaNet)]
        self.recurrent = Recurrent(len(states), config.linear_conv_kernel_dim, states[0]) if states else None

        # Interleaved M-RoPE: frequencies take turns to follow time, row and column, until a section is used up.
        pairs = torch.arange(int(config.head_dim * config.partial_rotary_factor) // 2)
        self.frequencies = (1 / config.rope_theta ** (pairs / len(pairs))).to(weights.device)
        self.axes = (pairs % 3 * (pairs // 3 < torch.tensor(config.mrope_section)[pairs % 3])).to(weights.device)

    def _read_words(self, weights: Checkpoint, name: str) -> torch.Tensor:
        size = self.config.vocab_size
        rows = weights.read(name, (size, self.config.hidden_size), slice(self.words.start, min(self.words.stop, size)))
        return F.pad(rows, (0, 0, 0, self.words.stop - size)) if self.words.stop > size else rows

    def forward(self, batch: Batch) -> torch.Tensor:
        if self.sharded:
            own = (batch.tokens - self.words.start).clamp_(0, len(self.embedding) - 1)
            is_own = (own + self.words.start == batch.tokens)[:, None]
            residual = all_reduce(self.embedding.index_select(0, own).mul_(is_own)).float()
        else:
            residual = self.embedding.index_select(0, batch.tokens).float()
        for row, embeddings in batch.embeddings:
            residual[row : row + len(embeddings)] = embeddings
        rotary = rotary_table(batch.positions.T.index_select(1, self.axes) * self.frequencies)
        for layer in self.layers:
            layer(self.ops, residual, batch, rotary)
        return residual

    def logits(self, hidden: torch.Tensor, rows: torch.Tensor) -> torch.Tensor | None:
        normed = self.ops.normed(hidden.index_select(0, rows), self.norm, self.config.rms_norm_eps, self.head.dtype)
        logits = gather(self.ops.linear(normed, self.head))
        return None if logits is None else logits[:, : self.config.vocab_size]
