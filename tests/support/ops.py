"""Records the torch ops that a piece of code runs."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

HOST_READS = {"_local_scalar_dense", "item", "is_nonzero", "nonzero", "masked_select", "bincount", "_unique2"}


class Ops(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []
        self.dtypes = set()
        self.largest_result = 0  # bytes, views left out

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.names.append(func.overloadpacket.__name__)
        if isinstance(result, torch.Tensor):
            self.dtypes.add(result.dtype)
            if func._schema.returns[0].alias_info is None:
                self.largest_result = max(self.largest_result, result.numel() * result.element_size())
        return result

    @property
    def host_reads(self):
        return HOST_READS.intersection(self.names)
