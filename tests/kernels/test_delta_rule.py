import gc
import weakref

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from tests.support.forms import DEVICE, each_form
from vllm_graft.kernels.delta import chunked
from vllm_graft.kernels.delta.reference import reference
from vllm_graft.kernels.delta.spec import Caches, Layers, Run, Walk
from vllm_graft.kernels.upload import Upload

pytestmark = pytest.mark.floor
LAYERS, KEY_HEADS, HEADS, KEY_SIZE, VALUE_SIZE, WIDTH, SLOTS = 2, 2, 4, 8, 12, 4, 48
CHANNELS = 2 * KEY_HEADS * KEY_SIZE + HEADS * VALUE_SIZE


def assert_like_the_reference(ops, walks, runs, change=lambda projected: None):
    tokens = sum(len(walk.targets) for walk in walks) + sum(run.tokens for run in runs)
    torch.manual_seed(tokens)
    rates = torch.tensor([[0.001, 0.1, 3, 1e4]] * LAYERS).log()
    small = (each.to(DEVICE) for each in (torch.randn(LAYERS, WIDTH, CHANNELS), torch.randn(LAYERS, HEADS), rates))
    layers = Layers(*small, KEY_SIZE, VALUE_SIZE, eps=0.01)
    caches = Caches(*(torch.randn(LAYERS, SLOTS, *shape, device=DEVICE) for shape, _ in layers.cache_shapes(None)))
    copies = Caches(*(cache.clone() for cache in caches))
    form = ops.recurrence(walks, runs, layers, caches, Upload(DEVICE))
    for layer, projected in enumerate(torch.randn(LAYERS, tokens, layers.width, device=DEVICE)):
        change(projected)
        expected = reference(walks, runs, layers, copies, layer, projected)
        torch.testing.assert_close(form(layer, projected), expected, atol=6e-4, rtol=2e-3)
    torch.testing.assert_close(caches, copies, atol=2e-3, rtol=2e-3)


def paths(walkers, steps, moves, sizes):
    slots, walks = iter(range(SLOTS - 1, -1, -1)), []
    for _ in range(walkers):
        targets = [next(slots) for _ in range(steps)]
        walks.append(Walk(next(slots) if moves else targets[-1], targets))
    return walks, [Run(n, next(slots), [(at, next(slots)) for at in sorted(points) if at <= n]) for n, points in sizes]


@given(
    st.integers(0, 3),
    st.integers(1, 8),
    st.booleans(),
    st.lists(st.tuples(st.integers(2, 200), st.sets(st.integers(1, 200), max_size=3)), max_size=3),
)
@example(2, 1, False, [(2, {1, 2}), (64, {64}), (65, {64})])
def test_any_batch_with_drafts_and_snapshots(walkers, steps, moves, sizes):
    from vllm_graft.kernels.ops import Ops

    assert_like_the_reference(Ops(), *paths(walkers or not sizes, steps, moves, sizes))


@each_form
@pytest.mark.parametrize(
    "case", [(1, 1, False, []), (1, 5, True, []), (2, 2, False, []), (2, 1, True, [(2, {1, 2}), (150, {64, 80})])]
)
def test_each_form(ops, case):
    assert_like_the_reference(ops, *paths(*case))


@each_form
def test_a_decode_does_not_keep_the_rows_of_a_prompt_beside_it(ops):
    small = (torch.randn(LAYERS, *shape, device=DEVICE) for shape in [(WIDTH, CHANNELS), (HEADS,), (HEADS,)])
    layers = Layers(*small, KEY_SIZE, VALUE_SIZE, eps=0.01)
    caches = Caches(*(torch.zeros(LAYERS, 2, *shape, device=DEVICE) for shape, _ in layers.cache_shapes(None)))
    form = ops.recurrence([Walk(0, [0])], [Run(9, 1)], layers, caches, Upload(DEVICE))
    projected = torch.randn(10, layers.width, device=DEVICE)
    form(0, projected)
    rows = weakref.ref(projected)
    del projected
    gc.collect()
    assert rows() is None


@each_form
def test_state_is_carried_from_one_round_of_chunks_to_the_next(ops, monkeypatch):
    monkeypatch.setattr(chunked, "_HEAD_CHUNKS", 2 * HEADS)
    assert_like_the_reference(ops, [], [Run(300, 1, [(100, 2), (200, 3)]), Run(70, 4)])


@each_form
def test_identical_keys_do_not_overflow_the_inverse(ops):
    """Powers of this chunk's matrix reach 1e18."""

    def alike(projected):
        projected[:] = projected[0].clone()
        projected[:, -2 * HEADS : -HEADS], projected[:, -HEADS:] = -100, 100  # no decay, and a beta of 1

    assert_like_the_reference(ops, [], [Run(128, 0)], alike)
