"""Whole models on the Triton ops, in the interpreter. On a GPU every other test runs them."""

import pytest
import torch

from tests.support.trees import python

pytest.importorskip("triton")
CODE = """
from unittest import mock
from tests.support import oracle, tiny
from tests.support.engine import assert_like_transformers, drafting, start
from vllm_graft.kernels.fused import matvec, rowwise

llm, prompt = start(folder := tiny.checkpoint({name!r}), max_num_batched_tokens=24), tiny.words(35, 0)
kernels = matvec._multiply, rowwise._add_and_norm, rowwise._rotate if {name!r} in tiny.ZOO else rowwise._turn_and_store
runs = [mock.patch.object(kernel, "run", wraps=kernel.run).start() for kernel in kernels]
assert_like_transformers(llm, folder, [(prompt, ())], count=3)
assert all(run.called for run in runs)
with drafting([prompt + oracle.greedy(folder, prompt, 5, ())[0]]):
    assert assert_like_transformers(llm, folder, [(prompt, ())], count=5)[0].num_cached_tokens == 32
"""


@pytest.mark.parametrize("name", ["llama", *(pytest.param(n, marks=pytest.mark.slow) for n in ("mixtral", "vision"))])
def test_it_gives_transformers_tokens(name):
    result = python(CODE.format(name=name), VLLM_GRAFT_TRITON="1")
    assert result.returncode == 0, result.stdout


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU has real graphs")
def test_a_captured_batch_serves_later_steps():
    result = python("from tests.support.graphs import check; check()", VLLM_GRAFT_TRITON="1")
    assert result.returncode == 0, result.stdout
