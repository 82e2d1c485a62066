import torch.nn.functional as F

from ixformer import note


def _into(output, result):
    return result if output is None else output.copy_(result)


def _needs_contiguous(*tensors):
    if not all(tensor.is_contiguous() for tensor in tensors):
        raise RuntimeError("expected contiguous tensors")


def linear(input, weight, bias=None, output=None):
    note("linear")
    _needs_contiguous(input, weight)
    return _into(output, F.linear(input, weight, bias))


def silu_and_mul(input, output=None):
    note("silu_and_mul")
    _needs_contiguous(input)
    gate, up = input.chunk(2, -1)
    return _into(output, F.silu(gate) * up)
