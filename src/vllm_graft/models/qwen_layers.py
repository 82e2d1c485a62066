"""The layers of Qwen3.5 and Qwen3.6. Each reads its share of the weights, and returns its share of a sum over ranks.

Every norm's weight is folded into the matrices that follow it, at load.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from vllm.distributed import tensor_model_parallel_all_reduce as all_reduce

from vllm_graft.errors import UnsupportedError
from vllm_graft.kernels.attention.paged import PagedAttention
from vllm_graft.kernels.attention.spec import Spec
from vllm_graft.kernels.experts import Experts
from vllm_graft.kernels.ops import Ops
from vllm_graft.kernels.pointwise import Rotary
from vllm_graft.models.checkpoint import Checkpoint
from vllm_graft.models.interface import Batch
from vllm_graft.models.qwen_config import Text

Tensor = torch.Tensor
_NORMS = "input", "post_attention"


class Step:
    """What the layers of one pass share."""

    def __init__(self, ops: Ops, batch: Batch, attention: PagedAttention, rotary: Rotary) -> None:
        self.ops, self.batch, self.attention, self.rotary = ops, batch, attention, rotary
        self.mixture: Callable[..., Tensor] | None = None  # made by the first layer that has experts


def norm_weight(weights: Checkpoint, name: str, size: int) -> Tensor:
    """For rows of length 1. It is stored as its distance from 1."""
    return (weights.read(f"{name}.weight", (size,), dtype=torch.float32) + 1) * size**0.5


class Layer:
    def __init__(
        self, weights: Checkpoint, name: str, config: Text, kind: str, number: int, block_size: int, ops: Ops
    ) -> None:
        """`number` counts the layers of its kind."""
        first, second = (norm_weight(weights, f"{name}.{part}_layernorm", config.hidden_size) for part in _NORMS)
        self.mixer: GatedAttention | GatedDeltaNet
        if kind == "full_attention":
            self.mixer = GatedAttention(weights, f"{name}.self_attn", config, number, block_size)
        else:
            self.mixer = GatedDeltaNet(weights, f"{name}.linear_attn", config, number)
        self.mixer.projection, self.mixer.output = map(ops.pack, (self.mixer.projection.mul_(first), self.mixer.output))
        self.mlp = (SparseMlp if config.num_experts else DenseMlp)(weights, f"{name}.mlp", config, second, ops)
        weights.release_scratch()

    def __call__(self, addend: Tensor | None, stream: Any, step: Step) -> Tensor:
        """`addend` and the result are still to be added to the residual stream."""
        _, projected = stream.projected(addend, self.mixer.projection)
        x, projected = stream.projected(all_reduce(self.mixer(projected, step)), self.mlp.projection)
        return all_reduce(self.mlp(x, projected, step))


class GatedAttention:
    def __init__(self, weights: Checkpoint, name: str, config: Text, number: int, block_size: int) -> None:
        hidden = config.hidden_size
        size = config.head_dim
        heads = config.num_attention_heads
        kv_heads = config.num_key_value_heads
        own = weights.share(heads, "attention heads", size)
        if kv_heads >= weights.ranks:
            own_kv = weights.share(kv_heads, "KV heads", size)
        elif weights.ranks % kv_heads:
            raise UnsupportedError(f"-tp {weights.ranks} is not a multiple of this model's {kv_heads} KV heads")
        else:  # several ranks keep the same one
            head = weights.rank * kv_heads // weights.ranks
            own_kv = slice(head * size, (head + 1) * size)

        paired = weights.read(f"{name}.q_proj.weight", (2 * heads * size, hidden), slice(2 * own.start, 2 * own.stop))
        query, gate = (part.flatten(0, 1) for part in paired.view(-1, 2, size, hidden).unbind(1))
        key, value = (weights.read(f"{name}.{part}_proj.weight", (kv_heads * size, hidden), own_kv) for part in "kv")
        self.projection = torch.cat([query, key, value, gate])
        self.output = weights.read(f"{name}.o_proj.weight", (hidden, heads * size), own, dim=1)
        self.spec = spec = Spec(len(query) // size, len(key) // size, size, block_size, weights.dtype, size**-0.5)
        q_norm, k_norm = (norm_weight(weights, f"{name}.{part}_norm", size) for part in "qk")
        self.scales = torch.stack([q_norm] * spec.heads + [k_norm] * spec.kv_heads)
        self.number, self.eps = number, config.rms_norm_eps

    def store(self, projected: Tensor, step: Step) -> Tensor:
        """Writes the keys and values to the cache. Returns all heads: queries, keys, values and gates."""
        heads, cache = projected.view(projected.shape[0], -1, self.spec.head_size), step.batch.kv
        step.ops.turn_and_store_(heads, self.scales, self.eps, step.rotary, cache[self.number], step.attention.slots)
        return heads

    def __call__(self, projected: Tensor, step: Step) -> Tensor:
        heads, count = self.store(projected, step), self.spec.heads
        out = step.attention.attend(self.spec, heads[:, :count], step.batch.kv[self.number])
        return step.ops.linear(step.ops.sigmoid_gate_(out, heads[:, -count:]).flatten(1), self.output)


class GatedDeltaNet:
    def __init__(self, weights: Checkpoint, name: str, config: Text, number: int) -> None:
        hidden, key_size, value_size = config.hidden_size, config.linear_key_head_dim, config.linear_value_head_dim
        key_heads = config.linear_num_key_heads
        heads = config.linear_num_value_heads
        width = config.linear_conv_kernel_dim
        keys, values = key_heads * key_size, heads * value_size
        own_heads, own_values = (weights.share(heads, "linear value heads", size) for size in (1, value_size))
        channels = [weights.share(key_heads, "linear key heads", key_size, offset) for offset in (0, keys)]
        channels.append(slice(2 * keys + own_values.start, 2 * keys + own_values.stop))

        parts = [
            weights.read(f"{name}.in_proj_qkv.weight", (2 * keys + values, hidden), *channels),
            weights.read(f"{name}.in_proj_z.weight", (values, hidden), own_values),
            *(weights.read(f"{name}.in_proj_{part}.weight", (heads, hidden), own_heads) for part in "ab"),
        ]
        self.projection, self.number = torch.cat(parts), number
        norm = weights.read(f"{name}.norm.weight", (value_size,), dtype=torch.float32)
        self.output = weights.read(f"{name}.out_proj.weight", (hidden, values), own_values, dim=1)
        self.output.view(hidden, -1, value_size).mul_(norm * value_size**0.5)
        taps = weights.read(f"{name}.conv1d.weight", (2 * keys + values, 1, width), *channels, dtype=torch.float32)
        per_head = (weights.read(f"{name}.{n}", (heads,), own_heads, dtype=torch.float32) for n in ("dt_bias", "A_log"))
        self.small_weights = taps[:, 0].T, *per_head

    def __call__(self, projected: Tensor, step: Step) -> Tensor:
        assert step.batch.recurrence
        return step.ops.linear(step.batch.recurrence(self.number, projected), self.output)


def _read_mlp(weights: Checkpoint, name: str, hidden: int, width: int) -> tuple[Tensor, Tensor]:
    own = weights.share(width, "MLP units")
    gate_up = [weights.read(f"{name}.{part}_proj.weight", (width, hidden), own) for part in ("gate", "up")]
    return torch.cat(gate_up), weights.read(f"{name}.down_proj.weight", (hidden, width), own, dim=1)


class DenseMlp:
    def __init__(self, weights: Checkpoint, name: str, config: Text, norm: Tensor, ops: Ops) -> None:
        gate_up, down = _read_mlp(weights, name, config.hidden_size, config.intermediate_size)
        self.projection, self.down = ops.pack(gate_up.mul_(norm)), ops.pack(down)

    def __call__(self, _x: Tensor, projected: Tensor, step: Step) -> Tensor:
        return step.ops.linear(step.ops.gated(projected), self.down)


class SparseMlp:
    def __init__(self, weights: Checkpoint, name: str, config: Text, norm: Tensor, _ops: Ops) -> None:
        hidden, experts, width = config.hidden_size, config.num_experts, config.moe_intermediate_size
        units = [weights.share(width, "expert units", offset=offset) for offset in (0, width)]
        shared = _read_mlp(weights, f"{name}.shared_expert", hidden, config.shared_expert_intermediate_size)
        shared = _as_experts(*shared, width // weights.ranks)
        router = weights.read(f"{name}.gate.weight", (experts, hidden))
        shared_gate, count = weights.read(f"{name}.shared_expert_gate.weight", (1, hidden)), experts + len(shared[0])
        copies = count - experts + -count % 8  # the matrix units need the scores' rows aligned
        self.projection = torch.cat([router, *[shared_gate] * copies]).mul_(norm)

        # All that stays is allocated before the large tensors that do not, or it would pin the holes that they leave.
        gate_up, down = (part.new_empty((count, *part.shape[1:])) for part in shared)
        gate_up[experts:], down[experts:] = shared
        if weights.has(f"{name}.experts.gate_up_proj") or not weights.has(f"{name}.experts.0."):
            fused = f"{name}.experts.gate_up_proj", (experts, 2 * width, hidden)
            for half, own in zip(gate_up[:experts].chunk(2, 1), units):
                half.copy_(weights.read(*fused, own, dim=1))
            down[:experts] = weights.read(f"{name}.experts.down_proj", (experts, hidden, width), units[0], dim=2)
        else:
            for expert in range(experts):
                gate_up[expert], down[expert] = _read_mlp(weights, f"{name}.experts.{expert}", hidden, width)
        self.experts = Experts(gate_up.mul_(norm), down, config.num_experts_per_tok, count - experts)

    def __call__(self, x: Tensor, scores: Tensor, step: Step) -> Tensor:
        step.mixture = step.mixture or step.ops.mixture(x, self.experts, step.ops.gated)
        return step.mixture(x, scores, self.experts)


def _as_experts(gate_up: Tensor, down: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """Cuts an MLP into experts of `width` units, whose sum it is."""
    padding, hidden = -down.shape[1] % width, len(down)
    gate_up = F.pad(gate_up.unflatten(0, (2, -1)), (0, 0, 0, padding)).view(2, -1, width, hidden)
    return gate_up.transpose(0, 1).flatten(1, 2), F.pad(down, (0, padding)).view(hidden, -1, width).transpose(0, 1)
