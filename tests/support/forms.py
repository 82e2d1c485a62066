"""The forms of the model's ops, for tests that hold each to the same reference."""

import pytest
import torch

from vllm_graft import devices
from vllm_graft.kernels.ops import Ops

DEVICE = torch.device(devices.detect().torch_type)
each_form = pytest.mark.parametrize("ops", [pytest.param(Ops(), id="torch")])
