"""One of the platform's four ranks, on an NVIDIA GPU: its flags, the torch forms, and a BI-V100's memory."""

import contextlib
import tempfile
from pathlib import Path

import torch
import yaml

from tests.support import shapes
from tests.support.server import serve
from tests.support.trees import environment

BI_V100_BYTES = 34_057_748_480


def platform_flags():
    command = yaml.safe_load((Path(__file__).parents[1] / "deploy/computility-run.yaml").read_text())["command"]
    flags = command[command.index("--max-model-len") :]
    return [*flags[: flags.index("-tp")], *flags[flags.index("-tp") + 2 :], "--dtype", "half"]


@contextlib.contextmanager
def with_random_weights(shape, *flags, **variables):
    env = environment(**variables)
    with (
        tempfile.TemporaryDirectory() as folder,
        serve(shapes.write_config(shape, folder), "--load-format", "dummy", *flags, env=env) as server,
    ):
        yield server


@contextlib.contextmanager
def one_rank():
    free, total = torch.cuda.mem_get_info()
    ballast = torch.empty(free - BI_V100_BYTES, dtype=torch.uint8, device="cuda")  # the rest really is gone
    flags = platform_flags()
    share = flags.index("--gpu-memory-utilization") + 1
    flags[share] = float(flags[share]) * BI_V100_BYTES / total
    with with_random_weights("rank", *flags, VLLM_GRAFT_TRITON="0") as server:
        yield server
    del ballast
    torch.cuda.empty_cache()


def tenth_of_a_rank():
    """Four layers. The device caches as many tokens and states as `one_rank` does on an H100."""
    cache = ["--num-gpu-blocks-override", 33_035, "--swap-space", 0.4]
    variables = {"VLLM_GRAFT_STATE_SLOTS": "186", "VLLM_GRAFT_TRITON": "0"}
    return with_random_weights("tenth", *platform_flags(), *cache, **variables)
