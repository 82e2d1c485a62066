import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.ops import Ops
from vllm_graft.kernels import experts, tiled_experts

pytestmark = pytest.mark.floor


def inputs(tokens, count, picks, skew):
    torch.manual_seed(tokens)
    shares, chosen = (torch.randn(tokens, count) + skew * torch.randn(count)).topk(picks)
    return (
        torch.randn(tokens, 16),
        chosen,
        shares.softmax(-1),
        torch.randn(count, 24, 16) / 4,
        torch.randn(count, 16, 12) / 4,
    )


@given(st.integers(1, 150), st.sampled_from([4, 32]), st.integers(1, 4), st.sampled_from([0, 1, 100]))
def test_any_routing(tokens, count, picks, skew):
    arguments = inputs(tokens, count, picks, skew)
    torch.testing.assert_close(experts.routed_experts(*arguments), experts.reference(*arguments))


@pytest.mark.parametrize("tokens", [3, 1100])
def test_in_a_small_workspace(monkeypatch, tokens):
    monkeypatch.setattr(tiled_experts, "WORKSPACE", 4000)
    arguments = inputs(tokens, 16, 2, 2)
    torch.testing.assert_close(experts.routed_experts(*arguments), experts.reference(*arguments))


def test_the_launches_depend_on_neither_the_tokens_nor_the_experts():
    seen = []
    for arguments in (inputs(2000, 32, 4, 0.5), inputs(9000, 128, 8, 0.5)):
        with Ops() as ops:
            experts.routed_experts(*arguments)
        seen.append(ops.launches)
    assert seen[0] == seen[1]


@pytest.mark.parametrize(("tokens", "most"), [(2048, 1.7), (16_384, 1.5)])
def test_skewed_routing_wastes_little(tokens, most):
    """With fewer tokens, padding is cheaper than reading an expert's weights again."""
    chosen = inputs(tokens, 256, 8, 0.45)[1]
    assert 0.3 < chosen.flatten().bincount().topk(26).values.sum() / chosen.numel() < 0.4
    first, further, *_ = tiled_experts.arrange(chosen, 256)
    assert first.numel() + further.numel() < most * chosen.numel()
