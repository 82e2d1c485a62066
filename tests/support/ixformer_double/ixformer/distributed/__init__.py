import torch.distributed

from ixformer import note

_distributed = None


def all_reduce(tensor, group, async_op=False):
    note("all_reduce")
    torch.distributed.all_reduce(tensor, group=group.of_torch)
