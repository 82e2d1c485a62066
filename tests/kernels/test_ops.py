"""Each form of the model's ops against its definition: on a GPU at the model's widths, else in Triton's interpreter."""

import pytest
import torch
import torch.nn.functional as F

from tests.support.forms import DEVICE, each_form
from vllm_graft.kernels import experts, pointwise
from vllm_graft.kernels.delta.reference import reference
from vllm_graft.kernels.delta.spec import Caches, Layers, Run, Walk
from vllm_graft.kernels.ops import TOLERANCE, relative_error
from vllm_graft.kernels.upload import Upload

ON_GPU = DEVICE.type == "cuda"
DTYPE = torch.bfloat16 if ON_GPU else torch.float32
HIDDEN = 2048 if ON_GPU else 72
pytestmark = each_form


def random(*shape, dtype=DTYPE):
    return torch.randn(shape, generator=torch.Generator(DEVICE).manual_seed(sum(shape)), device=DEVICE).to(dtype)


def assert_close(found, expected):
    assert found.shape == expected.shape
    assert relative_error(found, expected.float()) < TOLERANCE[found.dtype] / 2


def normed(x, eps):
    return x.float() * (x.float().square().mean(-1, keepdim=True) + eps).rsqrt() * x.shape[-1] ** -0.5


@pytest.mark.parametrize(
    ("rows", "count", "size"), [(1, 37, 24), (3, 9, 5120), (2, 5, 4096), (4, 600, 64), (5, 16, 64)]
)
def test_linear(ops, rows, count, size):
    x, weight = random(rows, size), random(count, size)
    assert_close(ops.linear(x, weight), x.float() @ weight.float().T)


@pytest.mark.parametrize("rows", [1, 3, 5])
def test_the_residual_stream(ops, rows):
    x, y, weight = random(rows, HIDDEN), random(rows + 1, HIDDEN)[1:], random(37, HIDDEN)
    stream = ops.residual(x, 0.5, ops.linear)
    for times, addend in enumerate([None, y, y]):
        found, projected = stream.projected(addend, weight)
        assert_close(found, expected := normed(x.float() + times * y.float(), 0.5))
        assert_close(projected, expected @ weight.float().T)
    assert_close(stream.normed(y), normed(x.float() + 3 * y.float(), 0.5))


def test_norms_and_gates(ops):
    x, y, both = random(3, HIDDEN), random(4, HIDDEN)[1:], random(3, 2 * 1100)
    assert_close(ops.normed(x, 0.5), normed(x, 0.5))
    assert_close(ops.normed(total := x.clone(), 0.5, y, y[0]), normed(x + y, 0.5) * y[0])
    assert_close(total, x + y)
    assert_close(ops.gated(both), F.silu(both[:, :1100].float()) * both[:, 1100:])
    gate, x = both.view(3, -1, 8)[:, -9:], random(3, 9, 8)
    assert_close(ops.sigmoid_gate_(x.clone(), gate), x * gate.float().sigmoid())


@pytest.mark.parametrize(("queries", "kv_heads", "size"), [(16, 2, 256), (3, 3, 40)])
def test_queries_and_keys_are_normed_turned_and_stored(ops, queries, kv_heads, size):
    turned, pairs, slots = queries + kv_heads, size // 8, torch.tensor([17, 3, 40], device=DEVICE)
    heads, scales = random(3, 2 * turned, size), random(turned, size, dtype=torch.float32)
    angles, cache = random(3, pairs, dtype=torch.float32), random(2, 3, 16, kv_heads, size)
    expected, stored = heads.float().clone(), cache.float().clone()
    x = normed(heads[:, :turned], 0.1) * scales
    turn = torch.complex(x[..., :pairs], x[..., pairs : 2 * pairs]) * torch.complex(angles.cos(), angles.sin())[:, None]
    expected[:, :turned] = torch.cat([turn.real, turn.imag, x[..., 2 * pairs :]], -1)
    stored.flatten(1, 2)[:, slots] = torch.stack(expected[:, queries : turned + kv_heads].chunk(2, 1))
    table = pointwise.rotary_table(angles.cos(), angles.sin())
    assert_close(ops.rotate_(x.contiguous(), table), expected[:, :turned])
    ops.turn_and_store_(heads, scales, 0.1, table, cache, slots)
    assert_close(heads, expected)
    assert_close(cache, stored)


def _experts(many=False):
    count, width, picks = (256 if many else 32, 512, 8) if ON_GPU else (64 if many else 6, 40, 2)
    weights = random(count + 2, 2 * width, HIDDEN) * HIDDEN**-0.5, random(count + 2, HIDDEN, width) * width**-0.5
    return experts.Experts(*weights, picks, shared=2)


@pytest.mark.parametrize("tokens", [1, 3, 4, 40, 230])
def test_a_mixture_of_experts(ops, tokens):
    x, layer = random(tokens, HIDDEN), _experts(many=tokens == 3)
    scores = (given := random(tokens, layer.routed + 8)).float()
    best, chosen = scores[:, : layer.routed].topk(layer.picks + 1)
    clear = best[:, -2] > best[:, -1]  # a tie for the last pick may go either way
    shares = torch.cat([best[:, :-1].softmax(-1), scores[:, layer.routed :][:, :2].sigmoid()], 1)
    chosen = torch.cat([chosen[:, :-1], torch.arange(2, device=DEVICE).expand(tokens, 2) + layer.routed], 1)
    expected = experts.reference(x, chosen, shares, layer.gate_up, layer.down)
    assert_close(ops.mixture(x, layer, ops.gated)(x, given, layer)[clear], expected[clear])


@pytest.mark.parametrize("tokens", [1, 5])
def test_a_row_of_nan_is_routed_somewhere_and_harms_no_other(ops, tokens):
    x, layer = random(tokens, HIDDEN), _experts()
    scores = random(tokens, layer.routed + 8)
    x[0] = scores[0] = torch.nan
    finite = ops.mixture(x, layer, ops.gated)(x, scores, layer).isfinite().all(1)
    assert finite.tolist() == [False] + [True] * (tokens - 1)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("key", "value"), [(128, 128), (16, 24)])
def test_the_delta_rule_in_16_bits(ops, dtype, key, value):
    taps, time_bias = random(1, 4, 32 * (key + value), dtype=torch.float32), random(1, 32, dtype=torch.float32)
    layers = Layers(taps, time_bias, torch.linspace(-6, 2, 32, device=DEVICE)[None], key, value, 1e-6)
    caches = Caches(*(random(1, 8, *shape, dtype=kind) for shape, kind in layers.cache_shapes(dtype)))
    copies = Caches(*(cache.clone() for cache in caches))
    paths = ([Walk(0, [1, 0])], [Run(300, 2, [(80, 3)]), Run(5, 4)])
    projected = random(307, layers.width, dtype=dtype)
    found = ops.recurrence(*paths, layers, caches, Upload(DEVICE))(0, projected)
    assert_close(found, reference(*paths, layers, copies, 0, projected))
    assert_close(caches.histories, copies.histories)
    assert_close(caches.states.to(dtype), copies.states)
