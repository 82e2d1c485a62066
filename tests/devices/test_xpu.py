"""Intel XPU, with a stand-in for the card."""

import contextlib
import re
from unittest import mock

import pytest
import torch

from tests.support import tiny, xpu_double
from tests.support.trees import ROOT, python
from vllm_graft.devices import xpu
from vllm_graft.errors import UnsupportedError

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="maps the card to a CPU")
SERVES = """
from tests.support import tiny, xpu_double
from tests.support.engine import PICTURES, TEXTS, assert_like_transformers, generate, start
import torch
card = xpu_double.install()

from vllm.platforms import current_platform as platform
assert platform.is_xpu() and "Max 1100" in platform.get_device_name()
assert platform.get_device_total_memory() == xpu_double.MEMORY
assert platform.get_device_capability() is None and not platform.has_device_capability(80)
assert platform.inference_mode is torch.no_grad

for name, cases in {"llama": TEXTS[2:5], "vision": TEXTS[2:5] + PICTURES[:1]}.items():
    llm = start(tiny.checkpoint(name), max_num_batched_tokens=48, mm_processor_kwargs={"max_pixels": 1 << 16})
    assert_like_transformers(llm, tiny.checkpoint(name), cases)

modes = set()
def noted(tokens, logits):
    modes.add((torch.is_grad_enabled(), torch.is_inference_mode_enabled()))
    return logits
generate(llm, [[1, 2] * 20], logits_processors=[noted])
assert (modes, card.backends, llm.llm_engine.scheduler.drafted) == ({(False, False)}, ["xccl"], 0)
assert card.placed > 100
"""


def test_it_gives_transformers_tokens_without_ipex_and_logs_each_rule_once_an_engine():
    result = python(SERVES, VLLM_ATTENTION_BACKEND="IPEX")
    assert result.returncode == 0, result.stdout
    for line in ("Eager mode", "Speculative decoding is off", "VLLM_ATTENTION_BACKEND=IPEX is ignored"):
        assert result.stdout.count(line) == 2, result.stdout


def configured(name="Arc Pro B70", native=True, **options):
    from vllm import EngineArgs

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.dict("os.environ"))
        for patch in xpu_double.answers(name, native):
            stack.enter_context(patch)
        stack.enter_context(mock.patch("vllm_graft.devices.detect", xpu.describe))
        stack.enter_context(mock.patch("vllm.config._get_and_verify_dtype", return_value=torch.bfloat16))
        config = EngineArgs(tiny.checkpoint("moe"), **options).create_engine_config()
    return config, " ".join(config.model_config.changes)


@pytest.mark.parametrize(
    ("card", "dtype", "logged"),
    [
        ({}, torch.bfloat16, False),
        ({"native": False}, torch.float16, True),
        ({"name": "Intel(R) Arc(TM) A770 Graphics"}, torch.float16, True),
        ({"native": False, "dtype": "bfloat16"}, torch.bfloat16, True),
    ],
)
def test_bfloat16_becomes_float16_where_it_is_unsound(card, dtype, logged):
    config, changes = configured(**card)
    assert (config.model_config.dtype, "bfloat16 is slow or unsound" in changes) == (dtype, logged)


def test_it_is_eager_even_if_graphs_are_asked_for(monkeypatch):
    monkeypatch.setenv("VLLM_GRAFT_GRAPHS", "1")
    assert configured()[0].model_config.enforce_eager


@pytest.mark.parametrize("options", [{"num_speculative_tokens": 2}, {"speculative_model": "[ngram]"}])
def test_a_request_for_speculation_is_refused(options):
    with pytest.raises(UnsupportedError, match="speculative decoding is not supported on the Arc"):
        configured(**options)


def test_several_cards_use_ray():
    pytest.importorskip("ray")
    config, changes = configured(tensor_parallel_size=2, distributed_executor_backend="mp")
    assert (config.parallel_config.distributed_executor_backend, "ray, with xccl" in changes) == ("ray", True)
    assert not configured()[0].parallel_config.use_ray


def test_every_name_that_we_use_is_in_the_real_torch_xpu():
    source = "".join(path.read_text() for path in (ROOT / "src").rglob("*.py"))
    names = set(re.findall(r"(?:torch\.xpu|\bgpu|runtime\([\w.]+\))\.(\w+)\(", source))
    assert {"is_bf16_supported", "mem_get_info", "max_memory_reserved", "set_device"} <= names
    assert [name for name in names if not hasattr(torch.xpu, name)] == []
