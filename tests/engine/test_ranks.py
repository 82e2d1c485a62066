import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.trees import NO_NETWORK, environment, python
from vllm_graft.engine import plan
from vllm_graft.errors import UnsupportedError
from vllm_graft.models.checkpoint import RandomCheckpoint

SLOW = pytest.mark.slow


@given(st.lists(st.integers(0, 12), min_size=1))
def test_a_plan_arrives_as_it_was_sent(blocks):
    (work,) = plan.decode(plan.encode(plan.Plan([plan.Work([5], 3, np.array(blocks), snapshots=[(1, 2)])]))).work
    assert (work.blocks.tolist(), work.tokens, work.snapshots) == (blocks, [5], [(1, 2)])


def test_a_decode_at_the_longest_context_is_a_small_message():
    assert len(plan.encode(plan.Plan([plan.Work([5], 262_143, np.arange(16_384))]))) < 64


def test_ranks_that_do_not_divide_the_model_are_refused():
    with pytest.raises(UnsupportedError, match="-tp 3 does not divide this model's 16 heads"):
        RandomCheckpoint([], "cpu", None, 0, 3).share(16, "heads")


@pytest.mark.parametrize(
    ("name", "ranks"),
    [("vision", 2), *(pytest.param(*case, marks=SLOW) for case in [("dense", 2), ("moe", 2), ("llama", 2)])]
    + [pytest.param(name, 4, marks=SLOW) for name in ("dense", "moe", "vision")],
)
def test_tensor_parallelism(name, ranks):
    result = python(f"from tests.support.ranks import check; check({name!r}, {ranks})")
    assert result.returncode == 0, result.stdout


@SLOW
def test_ray_across_two_network_namespaces():
    isolated = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]  # so that Ray's daemons end with it
    command = [*NO_NETWORK, *isolated, sys.executable, "-m", "tests.support.two_hosts"]
    result = subprocess.run(command, env=environment(HF_HUB_OFFLINE="1"), capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-5000:] + result.stderr[-5000:]
