"""A runner with a model's real shapes, on tensors that hold no data."""

import torch

from vllm_graft.engine.prefix_cache import Capacity
from vllm_graft.engine.runner import Runner
from vllm_graft.models import qwen_config
from vllm_graft.models.checkpoint import RandomCheckpoint
from vllm_graft.models.qwen import Qwen

META, BLOCK = torch.device("meta"), 16


class _Weightless(RandomCheckpoint):
    def _read(self, name, shape, index, dtype):
        return torch.empty(shape, dtype=dtype, device=META)[index].contiguous()


def runner(text_config, forms, dtype, ranks=1):
    config = qwen_config.from_json(text_config, None, None).text
    made = Runner(Qwen(_Weightless([], META, dtype, 0, ranks), config, BLOCK, None, forms.ops, True), forms, META)
    made.allocate(Capacity(BLOCK, 20_000, states=64))
    return made
