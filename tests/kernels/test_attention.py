import importlib.util

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from tests.support.ops import Ops
from vllm_graft import devices
from vllm_graft.devices.tiles import Tile, tuned_tiles
from vllm_graft.kernels.attention.partitioned import Partitioned
from vllm_graft.kernels.attention.pregathered import Pregathered
from vllm_graft.kernels.attention.problem import Problem, make_spec
from vllm_graft.kernels.attention.reference import Reference
from vllm_graft.kernels.upload import Upload

pytestmark = pytest.mark.floor
needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="Triton is not installed")

DEVICE = devices.detect()
ON_GPU = DEVICE.torch_type == "cuda"
HAS_HALF = ON_GPU or torch.__version__ >= "2.2"
TOLERANCE = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 1e-2}
VARIANTS = {
    "grouped": {},
    "one kv head, size 256": {"kv_heads": 1, "head_size": 256},
    "ungrouped, size 80": {"kv_heads": 4, "head_size": 80},
    "group of 3, size 128": {"heads": 6, "head_size": 128},
    "eight kv heads": {"heads": 8, "kv_heads": 8},
    "window": {"window": 37},
    "alibi": {"alibi": True},
    "soft cap": {"soft_cap": 2.0},
    "all three": {"window": 50, "alibi": True, "soft_cap": 2.0},
    "float16": {"dtype": torch.float16, "head_size": 256},
    "bfloat16": {"dtype": torch.bfloat16, "head_size": 256},
    "blocks of 1": {"block_size": 1},
}
PREFILLS = [(1, 0), (15, 0), (17, 16), (63, 500), (2, 31), (130, 7)]
DECODES = [(1, 0), (1, 15), (1, 16), (1, 700), (1, 1300)]


@pytest.fixture(params=VARIANTS)
def spec(request):
    if request.param == "float16" and not HAS_HALF:
        pytest.skip("this torch has no float16 matmul on a CPU")
    return make_spec(**VARIANTS[request.param])


def problem(spec, sizes, **options):
    return Problem.random(spec, sizes, DEVICE.torch_type, **options)


def test_the_reference_is_torchs_attention():
    case = Problem.random(make_spec(), [(20, 0)], shuffled=False)
    k, v = (cache.flatten(0, 1)[:20].repeat_interleave(2, 1).transpose(0, 1) for cache in (case.keys, case.values))
    expected = F.scaled_dot_product_attention(case.query.transpose(0, 1), k, v, is_causal=True)
    torch.testing.assert_close(case.run(case.build(Reference)), expected.transpose(0, 1))


@pytest.mark.parametrize("workspace", [1 << 26, 1 << 16])
def test_pregathered(spec, workspace):
    assert problem(spec, PREFILLS).error(Pregathered, workspace=workspace) < TOLERANCE[spec.dtype]


@pytest.mark.parametrize(
    "options", [{"one_pass_keys": 0}, {"one_pass_keys": 0, "workspace": 1 << 18}, {"one_pass_keys": 9999}]
)
@pytest.mark.parametrize("sizes", [DECODES, [(1, 1100), (1, 900)], [(1, 1500)]])
@pytest.mark.parametrize("shuffled", [True, False])
def test_partitioned(spec, options, sizes, shuffled):
    assert problem(spec, sizes, shuffled=shuffled).error(Partitioned, **options) < TOLERANCE[spec.dtype]


@pytest.mark.parametrize("length", [65_537, 262_144])
def test_partitioned_at_the_longest_contexts(length):
    case = problem(make_spec(heads=2, kv_heads=1), [(1, length - 1), (1, 3)])
    case.query *= 4  # a few keys dominate, so partitions must not count alike
    assert case.error(Partitioned, one_pass_keys=DEVICE.one_pass_keys) < 1e-4


@pytest.mark.parametrize("one_pass_keys", [0, 9999])
@pytest.mark.parametrize("sizes", [[(3, 0)], [(8, 1020)], [(2, 511), (2, 700), (2, 3)]])
def test_partitioned_with_drafts(spec, sizes, one_pass_keys):
    assert problem(spec, sizes).error(Partitioned, one_pass_keys=one_pass_keys) < TOLERANCE[spec.dtype]


def test_partitioned_leaves_other_rows_alone():
    case = problem(make_spec(), [(1, 600), (5, 0), (1, 9)])
    expected = case.run(case.build(Reference))
    del case.spans[1]
    found = case.run(case.build(Partitioned, one_pass_keys=0))
    torch.testing.assert_close(found[[0, 6]], expected[[0, 6]])
    assert found[1:6].isnan().all()


def test_partitioned_does_the_same_ops_for_any_number_of_sequences():
    def ops(count):
        case = problem(make_spec(), [(1, 600 + n) for n in range(count)])
        with Ops() as seen:
            case.run(case.build(Partitioned, one_pass_keys=0))
        return seen

    few, many = ops(2), ops(9)
    assert few.names == many.names
    assert not many.host_reads


def test_neighbouring_blocks_are_not_gathered():
    case = problem(make_spec(), [(1, 2000)], shuffled=False)
    with Ops() as seen:
        case.run(case.build(Partitioned, one_pass_keys=0))
    assert "index_select" not in seen.names


@pytest.mark.parametrize(("form", "new"), [(Pregathered, 64), (Partitioned, 1)])
def test_the_workspace_does_not_grow_with_the_context(form, new):
    options = {"workspace": 1 << 20} | ({"one_pass_keys": 1 << 20} if form is Partitioned else {})
    for cached in (10_000, 40_000):
        case = problem(make_spec(), [(new, cached)])
        built = case.build(form, **options)
        with Ops() as seen:
            case.run(built)
        assert seen.largest_result <= 1 << 20


def test_the_context_is_gathered_once():
    case = problem(make_spec(), [(3000, 100)])
    with Ops() as seen:
        case.run(case.build(Pregathered))
    assert seen.names.count("index_select") == 2 < seen.names.count("bmm")


@given(
    sizes=st.lists(st.tuples(st.integers(1, 70), st.integers(0, 600)), min_size=1, max_size=4),
    window=st.none() | st.integers(1, 80),
    workspace=st.sampled_from([1 << 14, 1 << 17, 1 << 26]),
    shuffled=st.booleans(),
)
def test_torch_forms_on_any_batch(sizes, window, workspace, shuffled):
    spec = make_spec(window=window)
    assert problem(spec, sizes, shuffled=shuffled).error(Pregathered, workspace=workspace) < 2e-5
    decodes = problem(spec, [(1 + sizes[0][0] % 8, cached) for _, cached in sizes], shuffled=shuffled)
    assert decodes.error(Partitioned, one_pass_keys=300, workspace=workspace) < 2e-5


def test_pregathered_without_causality():
    assert problem(make_spec(causal=False, block_size=1), [(45, 0), (3, 0)]).error(Pregathered) < 2e-5


def tiled_error(spec, sizes, kind, **options):
    from vllm_graft.kernels.attention.tiled import Tiled

    if spec.dtype == torch.bfloat16 and not ON_GPU:
        pytest.skip("Triton's interpreter multiplies bfloat16 wrongly")
    interpreted = Tile(64, 64, 4) if kind == "prefill" else Tile(16, 64, 4)
    tile = getattr(tuned_tiles(DEVICE, spec.head_size, spec.dtype.itemsize), kind) if ON_GPU else interpreted
    return problem(spec, sizes, unused=torch.nan).error(Tiled, tile=tile, **options)


@needs_triton
def test_triton_prefill(spec):
    assert (
        tiled_error(spec, [(1, 0), (17, 16), (2, 31), (40, 70)], "prefill", multiprocessors=1) < TOLERANCE[spec.dtype]
    )


@needs_triton
def test_triton_decode(spec):
    assert tiled_error(spec, DECODES[:4], "decode", multiprocessors=8) < TOLERANCE[spec.dtype]


@needs_triton
def test_triton_splits_a_short_query_on_a_long_context():
    from vllm_graft.kernels.attention.tiled import Tiled

    spec, sizes = make_spec(heads=2, kv_heads=1), [(9, 1500)]
    assert len(problem(spec, sizes).build(Tiled, tile=Tile(64, 64, 4), multiprocessors=4).jobs) == 4
    assert tiled_error(spec, sizes, "prefill", multiprocessors=4) < 2e-5


@needs_triton
@pytest.mark.parametrize(("shuffled", "sizes"), [(False, [(70, 200), (9, 300)]), (True, [(100, 300), (120, 70)])])
def test_triton_with_bulk_copies(shuffled, sizes):
    from vllm_graft.kernels.attention.tiled import Tiled

    case = problem(make_spec(heads=64, head_size=16, dtype=torch.float16), sizes, shuffled=shuffled, unused=torch.nan)
    options = {"tile": Tile(128, 64, 8, 3, bulk=True), "multiprocessors": 1}
    built = case.build(Tiled, **options)
    assert (built.bulk, built.gather) == (True, shuffled)
    assert case.error(Tiled, **options) < TOLERANCE[torch.float16]


@needs_triton
def test_triton_without_causality():
    spec = make_spec(causal=False, block_size=1, kv_heads=4, head_size=72)
    assert tiled_error(spec, [(100, 0)], "prefill", multiprocessors=1) < 2e-5


@needs_triton
@pytest.mark.parametrize(
    "steps", [([(1, 0), (1, 0)], [(1, 900), (1, 5)]), ([(2, 0), (30, 0)], [(16, 900), (16, 0)], [(29, 70), (3, 0)])]
)
def test_fixed_launches_do_not_depend_on_the_lengths(steps, monkeypatch):
    from vllm_graft.kernels.attention.tiled import Tiled

    monkeypatch.setattr(Upload, "fixed", True)
    spec, launches = make_spec(), set()
    for sizes in steps:
        assert tiled_error(spec, sizes, "decode", multiprocessors=8) < 2e-5
        built = problem(spec, sizes).build(Tiled, tile=Tile(16, 64, 4), multiprocessors=8)
        launches.add((built.tiles.shape, built.jobs.shape, built.merges.shape, built.part_count, built.used_rows))
    assert len(launches) == 1


@needs_triton
def test_a_fixed_launch_does_not_count_on_neighbouring_blocks(monkeypatch):
    from vllm_graft.kernels.attention.tiled import Tiled

    case = problem(make_spec(dtype=torch.float16), [(8, 0)], shuffled=False)
    options = {"tile": Tile(128, 64, 8, 3, bulk=True), "multiprocessors": 1}
    assert case.build(Tiled, **options).bulk
    monkeypatch.setattr(Upload, "fixed", True)
    assert not case.build(Tiled, **options).bulk
