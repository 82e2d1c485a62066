import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from vllm_graft.kernels import delta_rule
from vllm_graft.kernels.recurrence import Recurrence, Run
from vllm_graft.kernels.upload import Upload

pytestmark = pytest.mark.floor
KEY_HEADS, HEADS, KEY_SIZE, VALUE_SIZE, WIDTH, SLOTS = 2, 4, 8, 12, 4, 24
CHANNELS = 2 * KEY_HEADS * KEY_SIZE + HEADS * VALUE_SIZE


def inputs(tokens):
    torch.manual_seed(tokens)
    gates = -torch.rand(tokens, HEADS) * torch.tensor([0.001, 0.1, 3, 1e4]), torch.rand(tokens, HEADS)
    caches = torch.randn(SLOTS, WIDTH - 1, CHANNELS), torch.randn(SLOTS, HEADS, KEY_SIZE, VALUE_SIZE)
    return [torch.randn(tokens, CHANNELS), *gates, torch.randn(WIDTH, CHANNELS), *caches]


def assert_like_the_reference(arguments, runs):
    copies = [tensor.clone() for tensor in arguments]
    expected = delta_rule.reference(*copies, runs)
    found = delta_rule.gated_delta(*arguments, Recurrence(runs, WIDTH, Upload(torch.device("cpu"))))
    torch.testing.assert_close([found, *arguments], [expected, *copies], atol=1e-3, rtol=1e-3)


@given(st.lists(st.tuples(st.integers(1, 200), st.sets(st.integers(1, 200), max_size=3)), min_size=1, max_size=4))
@example([(1, set()), (1, set()), (2, {1, 2}), (64, {64}), (65, {64})])
def test_any_batch_with_snapshots(sizes):
    slots, runs = iter(range(SLOTS - 1, -1, -1)), []
    for tokens, points in sorted(sizes, key=lambda size: size[0] > 1):
        runs.append(Run(tokens, next(slots), [(at, next(slots)) for at in sorted(points) if at <= tokens > 1]))
    assert_like_the_reference(inputs(sum(run.tokens for run in runs)), runs)


def test_state_is_carried_from_one_round_of_chunks_to_the_next(monkeypatch):
    monkeypatch.setattr(delta_rule, "_HEAD_CHUNKS", 2 * HEADS)
    assert_like_the_reference(inputs(570), [Run(500, 1, [(100, 2), (300, 3)]), Run(70, 4)])


def test_identical_keys_do_not_overflow_the_inverse():
    """Powers of this chunk's matrix reach 1e18."""
    mixed, log_decay, beta, *others = inputs(128)
    assert_like_the_reference([mixed[:1].repeat(128, 1), log_decay * 0, beta * 0 + 1, *others], [Run(128, 0)])
