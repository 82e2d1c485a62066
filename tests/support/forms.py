"""The forms of the model's ops, for tests that hold each to the same reference."""

import importlib.util

import pytest
import torch

from vllm_graft import devices
from vllm_graft.kernels.ops import Ops

DEVICE = torch.device(devices.detect().torch_type)
FORMS = {"torch": Ops()}
if importlib.util.find_spec("triton"):
    from vllm_graft.kernels.fused import fused_ops

    FORMS["Triton"] = fused_ops(devices.detect())
each_form = pytest.mark.parametrize("ops", FORMS.values(), ids=FORMS.keys())
