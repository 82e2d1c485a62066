"""Records the torch ops that a piece of code runs."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten

HOST_READS = {"_local_scalar_dense", "item", "is_nonzero", "nonzero", "masked_select", "bincount", "_unique2"}


def is_launch(func, args, result):
    """Whether an op writes to memory."""
    outputs, name = tree_flatten(result)[0], func.overloadpacket.__name__
    if "empty" in name or not all(isinstance(each, torch.Tensor) for each in outputs):
        return False
    given = {each.untyped_storage()._cdata for each in tree_flatten(args)[0] if isinstance(each, torch.Tensor)}
    return func._schema.is_mutable or any(each.untyped_storage()._cdata not in given for each in outputs)


class Ops(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []
        self.launches = []  # the names, less views and allocations
        self.dtypes = set()
        self.largest_result = 0  # bytes, views left out

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.names.append(func.overloadpacket.__name__)
        if is_launch(func, args, result):
            self.launches.append(self.names[-1])
        if isinstance(result, torch.Tensor):
            self.dtypes.add(result.dtype)
            if func._schema.returns[0].alias_info is None:
                self.largest_result = max(self.largest_result, result.numel() * result.element_size())
        return result

    @property
    def host_reads(self):
        return HOST_READS.intersection(self.names)
