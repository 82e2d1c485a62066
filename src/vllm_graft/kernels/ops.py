"""Small ops that a vendor's library may do in fewer launches than torch."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

from vllm_graft.kernels.experts import gated
from vllm_graft.kernels.pointwise import rms_norm

Tensor = torch.Tensor
TOLERANCE = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 3e-2}


def _normed(x: Tensor, weight: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
    return rms_norm(x, weight, eps).to(dtype)


@dataclass(frozen=True)
class Ops:
    linear: Callable[[Tensor, Tensor], Tensor] = F.linear
    gated: Callable[[Tensor], Tensor] = gated
    normed: Callable[[Tensor, Tensor, float, torch.dtype], Tensor] = _normed  # from float32


def relative_error(found: Tensor, expected: Tensor) -> float:
    return float((found.float().cpu() - expected.cpu()).norm() / expected.norm())


def example(name: str, rows: int, device: torch.device, dtype: torch.dtype) -> tuple[list[Any], Tensor]:
    """Arguments for an op, and its result in float32 on the host."""
    random = torch.Generator().manual_seed(rows)
    x, weight = torch.randn(rows, 2048, generator=random), torch.randn(520, 2048, generator=random)
    if name == "normed":  # some rows are beyond float16, and some so small that the epsilon counts
        x *= torch.tensor([1e5, 1, 2e-3])[torch.arange(rows) % 3, None]
        return [x.to(device), weight[0].to(device), 1e-6, dtype], _normed(x, weight[0], 1e-6, torch.float32)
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
