"""Counts what one of four BI-V100 ranks does in a step, by running the real code on tensors that hold no data."""

import collections
import contextlib
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten

from tests.support import shapes, weightless
from tests.support.ops import is_launch
from vllm_graft.devices import bi_v100
from vllm_graft.engine.forms import Forms
from vllm_graft.engine.plan import Plan, Work
from vllm_graft.kernels.sampling import Draw, sample
from vllm_graft.models.interface import GUESS

RANKS = 4
_NARROW = 32  # rows, up to which a matmul is priced as the library's one-row case
_GATHERS, _SCATTERS = {"index_select", "index", "gather"}, {"index_copy_", "index_put_", "index_fill_", "scatter_"}


def _bytes(tensors):
    """A broadcast dimension is read once."""
    return sum(np.prod([n for n, step in zip(t.shape, t.stride()) if step], dtype=int) * t.itemsize for t in tensors)


def _tensors(tree):
    return [each for each in tree_flatten(tree)[0] if isinstance(each, torch.Tensor)]


class _Counting(TorchDispatchMode):
    def __init__(self, counts, tokens):
        super().__init__()
        self.counts, self.tokens = counts, tokens

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name, kwargs, counts = func.overloadpacket.__name__, kwargs or {}, self.counts
        if name == "_to_copy" and args[0].is_meta and kwargs.get("device") == torch.device("cpu"):
            counts["host_reads"] += 1
            return skewed_picks(self.tokens).flatten().bincount(minlength=len(args[0]))
        result = func(*args, **kwargs)
        inputs, outputs = _tensors(args), _tensors(result)
        if not (any(each.is_meta for each in outputs) and is_launch(func, args, result)):
            return result
        counts["launches"] += 1
        if name.rstrip("_") in ("mm", "bmm", "addmm", "baddbmm"):
            half = "fp16" if result.dtype == torch.float16 else "fp32"
            counts[f"{half}_flops"] += 2 * result.numel() * inputs[-1].shape[-2]
            narrow = min(result.shape[-2:]) <= _NARROW
            counts["narrow_bytes" if narrow else "bytes"] += int(_bytes([*inputs[-2:], result]))
        else:
            moved = 2 * outputs if name in _GATHERS else 2 * inputs[1:] if name in _SCATTERS else inputs + outputs
            counts["bytes"] += int(_bytes(moved))
        return result


def skewed_picks(tokens):
    """Eight of 256 experts, the busiest tenth of which gets a third of the picks, and the shared one."""
    rng = np.random.default_rng(0)
    scores = rng.normal(size=(tokens, 256)) + 0.45 * rng.normal(size=256)
    return torch.from_numpy(np.pad(scores.argpartition(-8)[:, -8:], ((0, 0), (0, 1)), constant_values=256))


class Counter:
    def __init__(self):
        with mock.patch.dict("os.environ"):
            forms = Forms(bi_v100.describe())
        self.runner = weightless.runner(shapes.SHAPES["whole"], forms, torch.float16, RANKS)

    def __call__(self, new, cached, drafts=0):
        """Of a step, with its sampling. The blocks are neighbours, as the pool hands them out."""
        counts, length = collections.Counter(host_reads=1), cached + new + drafts
        work = Work([0] * new + [GUESS] * drafts, cached, np.arange(-(-length // weightless.BLOCK)), 1 + drafts, drafts)
        work.spares = list(range(1, 1 + drafts))

        def collective(tensor, *_, ranks=1):
            counts.update(collectives=1, collective_bytes=tensor.nbytes * ranks)
            return tensor.new_empty((len(tensor), tensor.shape[1] * ranks))

        group = SimpleNamespace(all_reduce=collective, gather=lambda tensor, *_: collective(tensor, ranks=RANKS))
        with contextlib.ExitStack() as stack:
            stack.enter_context(mock.patch("vllm.distributed.communication_op.get_tp_group", lambda: group))
            stack.enter_context(_Counting(counts, new + drafts))
            logits = self.runner.run(Plan([work])).logits
            sample(logits.float(), [Draw(1.0, 20, 0.95)] * len(logits))
        return dict(counts)
