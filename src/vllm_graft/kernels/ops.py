"""The ops that a model is made of, in their torch forms. A vendor's library or Triton may replace some."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

from vllm_graft.kernels import pointwise, sampling
from vllm_graft.kernels.delta.recurrence import Recurrence
from vllm_graft.kernels.experts import Mixture, routed_experts

Tensor = torch.Tensor
TOLERANCE = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 3e-2}


@dataclass(frozen=True)
class Ops:
    pack: Callable[[Tensor], Tensor] = Tensor.contiguous  # a weight, into the layout that `linear` reads fastest
    linear: Callable[..., Tensor] = F.linear
    gated: Callable[[Tensor], Tensor] = pointwise.gated
    normed: Callable[..., Tensor] = pointwise.normed
    rotate_: Callable[[Tensor, pointwise.Rotary], Tensor] = pointwise.rotate_
    sigmoid_gate_: Callable[[Tensor, Tensor], Tensor] = pointwise.sigmoid_gate_
    turn_and_store_: Callable[..., None] = pointwise.turn_and_store_
    routed_experts: Callable[..., Tensor] = routed_experts
    sample: Callable[[Tensor, Sequence[sampling.Draw]], Tensor] = sampling.checked_sample
    # These are made once a step.
    residual: Callable[..., Any] = pointwise.Residual
    mixture: Callable[..., Any] = Mixture
    recurrence: Callable[..., Recurrence] = Recurrence


def relative_error(found: Tensor, expected: Tensor) -> float:
    return float((found.float().cpu() - expected.cpu()).norm() / expected.norm())


def example(name: str, rows: int, device: torch.device, dtype: torch.dtype) -> tuple[list[Any], Tensor]:
    """Arguments for `linear` or `gated`, and its result in float32 on the host."""
    random = torch.Generator().manual_seed(rows)
    x, weight = torch.randn(rows, 2048, generator=random), torch.randn(520, 2048, generator=random)
    inputs = [x.to(dtype), weight.to(dtype)] if name == "linear" else [x.to(dtype)]
    return [each.to(device) for each in inputs], getattr(Ops, name)(*(each.float() for each in inputs))


def checked(offered: Mapping[str, Any], device: torch.device, dtype: torch.dtype) -> tuple[Ops, dict[str, str]]:
    """Takes each op that gives the right results here. Also returns why the others were not taken."""
    refused = {}
    for name, op in offered.items():
        try:
            errors = [
                relative_error(op(*given), expected)
                for given, expected in (example(name, n, device, dtype) for n in (1, 3, 300))
            ]
        except Exception as error:
            refused[name] = f"it raises {error!r}"
        else:
            if not all(error < TOLERANCE[dtype] for error in errors):
                refused[name] = f"its relative error is {max(errors):.2g}"
    return Ops(**{name: op for name, op in offered.items() if name not in refused}), refused
