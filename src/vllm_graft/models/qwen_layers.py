"""The layers of Qwen3.5 and Qwen3.6. Each reads its share of the weights, and returns its share of a sum over ranks."""

import torch
import torch.nn.functional as F

from vllm_graft.errors import UnsupportedError
from vllm_graft.kernels.attention.spec import Spec
from vllm_graft.kernels.delta_rule import gated_delta
from vllm_graft.kernels.experts import routed_experts
from vllm_graft.kernels.ops import Ops
from vllm_graft.kernels.pointwise import rms_norm, rotate_
from vllm_graft.models.checkpoint import Checkpoint
from vllm_graft.models.interface import Batch
from vllm_graft.models.qwen_config import Text

Tensor = torch.Tensor


def norm_weight(weights: Checkpoint, name: str, size: int) -> Tensor:
    """Stored as its distance from 1."""
    return weights.read(f"{name}.weight", (size,), dtype=torch.float32) + 1


class GatedAttention:
    def __init__(self, weights: Checkpoint, name: str, config: Text, number: int, block_size: int) -> None:
        hidden, size, heads, kv_heads = (
            config.hidden_size,
            config.head_dim,
            config.num_attention_heads,
            config.num_key_value_heads,
        )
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
        self.norms = torch.stack([q_norm] * spec.heads + [k_norm] * spec.kv_heads)
        self.number, self.eps = number, config.rms_norm_eps

    def __call__(self, ops: Ops, x: Tensor, batch: Batch, rotary: tuple[Tensor, Tensor]) -> Tensor:
        spec = self.spec
        heads = ops.linear(x, self.projection).view(len(x), -1, spec.head_size)
        turned, value, gate = heads.split([spec.heads + spec.kv_heads, spec.kv_heads, spec.heads], 1)
        turned = rotate_(rms_norm(turned, self.norms, self.eps), rotary).to(x.dtype)
        out = batch.attention(spec, turned[:, : spec.heads], turned[:, spec.heads :], value, batch.kv[self.number])
        return ops.linear(out.mul_(gate.sigmoid()).flatten(1), self.output)


class GatedDeltaNet:
    def __init__(self, weights: Checkpoint, name: str, config: Text, number: int) -> None:
        hidden, key_size, value_size = config.hidden_size, config.linear_key_head_dim, config.linear_value_head_dim
        key_heads, heads, width = (
            config.linear_num_key_heads,
            config.linear_num_value_heads,
            config.linear_conv_kernel_dim,
        )
        keys, values = key_heads * key_size, heads * value_size
        own_heads, own_values = (weights.share(heads, "linear value heads", size) for size in (1, value_size))
        channels = [weights.share(key_heads, "linear key heads", key_size, offset) for offset in (0, keys)]
        channels.append(slice(2 * keys + own_values.start, 2 * keys + own_values.stop))

        parts = [
            weights.read(f"{name}.in_proj_qkv.weight", (2 * keys + values, hidden), *channels),
            weights.read(f"{name}.in_proj_z.weight", (values, hidden), own_values),
            *(weights.read(f"{name}.in_proj_{part}.weight", (heads, hidden), own_heads) for part in "ab"),
        ]
        self.projection, self.sizes = torch.cat(parts), [len(part) for part in parts]
        self.output = weights.read(f"{name}.out_proj.weight", (hidden, values), own_values, dim=1)
        taps = weights.read(f"{name}.conv1d.weight", (2 * keys + values, 1, width), *channels, dtype=torch.float32)
        self.taps = taps[:, 0].T.contiguous()
        self.rate = -weights.read(f"{name}.A_log", (heads,), own_heads, dtype=torch.float32).exp()
        self.time_bias = weights.read(f"{name}.dt_bias", (heads,), own_heads, dtype=torch.float32)
        self.norm = weights.read(f"{name}.norm.weight", (value_size,), dtype=torch.float32)
        self.number, self.eps = number, config.rms_norm_eps
        self.state: list[tuple[tuple[int, ...], torch.dtype]] = [
            ((width - 1, len(taps)), weights.dtype),
            ((len(self.rate), key_size, value_size), torch.float32),
        ]

    def __call__(self, ops: Ops, x: Tensor, batch: Batch, _rotary: object) -> Tensor:
        assert batch.recurrence
        mixed, gate, time, beta = ops.linear(x, self.projection).split(self.sizes, 1)
        log_decay = F.softplus(time + self.time_bias).mul_(self.rate)
        history, state = batch.states[self.number]
        out = gated_delta(mixed, log_decay, beta.float().sigmoid(), self.taps, history, state, batch.recurrence)
        out = rms_norm(out, self.norm, self.eps).flatten(1).mul_(F.silu(gate))
        return ops.linear(out.to(x.dtype), self.output)


def _read_mlp(weights: Checkpoint, name: str, hidden: int, width: int) -> tuple[Tensor, Tensor]:
    own = weights.share(width, "MLP units")
    gate_up = [weights.read(f"{name}.{part}_proj.weight", (width, hidden), own) for part in ("gate", "up")]
    return torch.cat(gate_up), weights.read(f"{name}.down_proj.weight", (hidden, width), own, dim=1)


class DenseMlp:
    def __init__(self, weights: Checkpoint, name: str, config: Text) -> None:
        self.gate_up, self.down = _read_mlp(weights, name, config.hidden_size, config.intermediate_size)

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        return ops.linear(ops.gated(ops.linear(x, self.gate_up)), self.down)


class SparseMlp:
    def __init__(self, weights: Checkpoint, name: str, config: Text) -> None:
        hidden, experts, width = config.hidden_size, config.num_experts, config.moe_intermediate_size
        if weights.has(f"{name}.experts.gate_up_proj") or not weights.has(f"{name}.experts.0."):
            own, own_up = (weights.share(width, "expert units", offset=offset) for offset in (0, width))
            self.gate_up = weights.read(
                f"{name}.experts.gate_up_proj", (experts, 2 * width, hidden), own, own_up, dim=1
            )
            self.down = weights.read(f"{name}.experts.down_proj", (experts, hidden, width), own, dim=2)
        else:
            each = [_read_mlp(weights, f"{name}.experts.{expert}", hidden, width) for expert in range(experts)]
            self.gate_up, self.down = map(torch.stack, zip(*each))

        shared, self.shared_down = _read_mlp(
            weights, f"{name}.shared_expert", hidden, config.shared_expert_intermediate_size
        )
        router = weights.read(f"{name}.gate.weight", (experts, hidden))
        shared_gate = weights.read(f"{name}.shared_expert_gate.weight", (1, hidden))
        # Eight copies of that row keep the result's rows aligned for the matrix units.
        self.projection, self.sizes = torch.cat([shared, router, *[shared_gate] * 8]), [len(shared), experts, 1, 7]
        self.picks = config.num_experts_per_tok

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        shared, scores, shared_gate, _ = ops.linear(x, self.projection).split(self.sizes, 1)
        best, chosen = scores.topk(self.picks)
        out = routed_experts(x, chosen, best.softmax(-1), self.gate_up, self.down)
        return out.addmm_(ops.gated(shared).mul_(shared_gate.sigmoid()), self.shared_down.T)
