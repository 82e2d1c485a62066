"""The BI-V100's rules, with a stand-in for its library."""

import shutil

import pytest
import torch

from tests.support.trees import ROOT, contents, python
from vllm_graft.cli import main
from vllm_graft.devices import bi_v100
from vllm_graft.kernels import ops

DOUBLE = ROOT / "tests/support/ixformer_double"
CPU = torch.device("cpu")


@pytest.fixture
def offered(monkeypatch):
    monkeypatch.syspath_prepend(DOUBLE)
    assert bi_v100.has_vendor_stack()
    return dict(bi_v100.describe().vendor_ops())


def test_its_ops_are_taken_in_float16(offered):
    taken, refused = ops.checked(offered, CPU, torch.float16)
    assert (taken, refused) == (ops.Ops(**offered), {})


@pytest.mark.parametrize(
    "wrong", [lambda x: x[:, :1024], lambda x: ops.Ops.gated(x) * torch.nan, lambda x: x.no_such_method()]
)
def test_an_op_that_is_wrong_or_raises_is_left_out(offered, wrong):
    taken, refused = ops.checked(offered | {"gated": wrong}, CPU, torch.float16)
    assert (taken.gated, taken.linear, list(refused)) == (ops.Ops.gated, offered["linear"], ["gated"])


def test_it_takes_float16_and_no_graphs_unless_asked(monkeypatch):
    from vllm import EngineArgs

    from tests.support import tiny

    monkeypatch.setattr("vllm_graft.devices.detect", bi_v100.describe)
    monkeypatch.setattr("vllm.config._get_and_verify_dtype", lambda *_: torch.bfloat16)
    model = EngineArgs(tiny.checkpoint("moe")).create_engine_config().model_config
    assert (model.dtype, model.enforce_eager) == (torch.float16, True)
    monkeypatch.setenv("VLLM_GRAFT_GRAPHS", "1")
    assert not EngineArgs(tiny.checkpoint("moe")).create_engine_config().model_config.enforce_eager


@pytest.mark.slow
def test_a_wrong_all_reduce_is_replaced_by_torchs(tmp_path):
    shutil.copytree(DOUBLE, tmp_path, dirs_exist_ok=True)
    (tmp_path / "ixformer/distributed/__init__.py").write_text("def all_reduce(*_, **__): pass\n")
    result = python("from tests.support.ranks import check; check('moe', 2)", tmp_path, VLLM_GRAFT_BI_V100="1")
    assert (result.returncode, "gives wrong sums" in result.stdout) == (0, True), result.stdout


@pytest.mark.floor
@pytest.mark.parametrize(("model", "ranks"), [("llama", 1), ("vision", 2)])
def test_the_series_fits_the_vendors_tree_and_serves_from_it(request, tmp_path, model, ranks):
    if not (given := request.config.getoption("--vendor-tree")):
        pytest.skip("needs --vendor-tree")
    pytest.importorskip("triton", reason="the vendor's tree imports it")
    before = contents(tree := shutil.copytree(given, tmp_path / "vllm"))
    assert [main([command, "--tree", str(tree)]) for command in ("patch", "check")] == [0, 0]
    code = f"import vllm; assert {str(tree)!r} in vllm.__file__\n"
    code += f"from tests.support.ranks import check; check({model!r}, {ranks})"
    assert (result := python(code, tmp_path, DOUBLE, VLLM_GRAFT_BI_V100="1")).returncode == 0, result.stdout
    assert main(["revert", "--tree", str(tree)]) == 0
    assert contents(tree) == before
