"""Linear layers on a CPU. With weights in oneDNN's own layout, a few rows run up to twice as fast."""

import torch
import torch.nn.functional as F

Tensor = torch.Tensor


def pack(weight: Tensor) -> Tensor:
    """The result serves `linear` alone."""
    if not (torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled):
        return weight
    onednn = torch.ops.mkldnn
    computes = weight.dtype == torch.float32 or (weight.dtype == torch.bfloat16 and onednn._is_mkldnn_bf16_supported())
    return onednn._reorder_linear_weight(weight, 1) if computes else weight


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if weight.is_mkldnn:
        return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")
    return F.linear(x, weight, bias)
