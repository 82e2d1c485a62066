"""Each patch has a symptom: code that runs on the patched tree, and fails on one that lacks just that patch."""

import functools
import textwrap

import pytest
import torch

from tests.support import tiny
from tests.support.trees import SERIES, python, tree_without

PRELUDE = """
import asyncio, os, pathlib, sys, tempfile
from unittest import mock
import pytest, torch
from tests.support import tiny
from tests.support.engine import TEXTS, assert_like_transformers, generate, start

def like_transformers(name, **options):
    llm = start(tiny.checkpoint(name), **options)
    assert_like_transformers(llm, tiny.checkpoint(name), TEXTS[3:5])
    return llm

def forms_run(**options):
    '''The forms of attention that a prompt and a decode go through.'''
    from vllm_graft.kernels.attention.paged import PagedAttention
    llm, forms, call = start(tiny.checkpoint("llama"), **options), [], PagedAttention.__call__
    def noted(self, spec, *tensors):
        forms.extend(self._forms[spec])
        return call(self, spec, *tensors)
    with mock.patch.object(PagedAttention, "__call__", noted):
        generate(llm, [TEXTS[4][0]], max_tokens=2)
    return forms[0], forms[-1]
"""
SYMPTOMS = {
    "any_device": "like_transformers('llama'); from vllm.platforms import current_platform as p; assert p.is_cpu()",
    "attention_backend": "like_transformers('llama')",
    "enable_triton": """
        os.environ["VLLM_GRAFT_TRITON"] = "0"
        assert "Tiled" not in [type(form).__name__ for form in forms_run()]""",
    "engine_config": "assert like_transformers('llama').llm_engine.cache_config.enable_prefix_caching",
    "hf_config": "like_transformers('llama')",
    "hf_tokenizer": "like_transformers('llama')",
    "new_fastapi": """
        import warnings
        from vllm.entrypoints.openai import api_server
        args = api_server.make_arg_parser(api_server.FlexibleArgumentParser()).parse_args(["--disable-fastapi-docs"])
        warnings.filterwarnings("error", "The `docs_url` parameter is deprecated")
        assert not {"/docs", "/redoc"} & {getattr(route, "path", "") for route in api_server.build_app(args).routes}""",
    "new_torch": "import torch; vars(torch.jit).pop('script', None); import vllm",
    "new_triton": "from vllm.triton_utils import libentry, maybe_set_triton_cache_manager as m; m()",
    "no_sphinx": """
        sys.path.append(folder := tempfile.mkdtemp())
        os.mkdir(folder + "/sphinx")
        import vllm.entrypoints.openai.protocol, vllm.platforms.cuda
        assert "sphinx" not in sys.modules""",
    "no_step_dump": """
        llm = start(tiny.published_fuyu(pathlib.Path(tempfile.mkdtemp())))
        llm.llm_engine.model_executor.driver_worker.model_runner.model.forward = lambda **inputs: 1 / 0
        with mock.patch("builtins.open", mock.mock_open()) as opened, pytest.raises(ZeroDivisionError):
            generate(llm, [TEXTS[4][0]])
        opened().write.assert_not_called()""",
    "no_usage_stats": "from vllm.usage.usage_lib import is_usage_stats_enabled as enabled; assert not enabled()",
    "old_torch": "import vllm.worker.model_runner",
    "one_worker": "like_transformers('llama')",
    "only_safetensors": """
        from safetensors.torch import load_file
        weights = pathlib.Path(tiny.altered("llama", pathlib.Path(tempfile.mkdtemp()))) / "model.safetensors"
        torch.save(load_file(weights), weights.with_name("pytorch_model.bin"))
        weights.unlink()
        with pytest.raises(ValueError, match="only pickled weights"):
            start(str(weights.parent))""",
    "optional_mistral": "import vllm",
    "own_engine": "like_transformers('llama')",
    "own_guides": """
        from vllm import AsyncEngineArgs, AsyncLLMEngine
        from vllm.sampling_params import GuidedDecodingParams, SamplingParams
        from vllm.engine.async_llm_engine import build_guided_decoding_logits_processor_async as in_the_client
        async def main():
            params = SamplingParams(guided_decoding=GuidedDecodingParams(choice=["yes"]))
            params = await in_the_client(sampling_params=params, tokenizer=None, default_guided_backend="outlines")
            engine = AsyncLLMEngine.from_engine_args(AsyncEngineArgs(tiny.checkpoint("llama"), max_model_len=64))
            assert [output async for output in engine.generate("a", params, "0")][-1].outputs[0].text == "yes"
        asyncio.run(main())""",
    "own_server": """
        import psutil
        from tests.support.server import serve
        with serve(tiny.checkpoint("llama"), "--host", "127.0.0.1", "--disable-frontend-multiprocessing") as server:
            sockets = psutil.Process(server.process.pid).net_connections()
            assert ("127.0.0.1", server.port) in [each.laddr for each in sockets if each.status == "LISTEN"]""",
    "partitioned_decode": "assert type(forms_run()[1]).__name__ == 'Partitioned'",
    "pregathered_attention": "assert type(forms_run()[0]).__name__ == 'Pregathered'",
    "private_engine_socket": """
        from vllm.utils import get_open_zmq_ipc_path
        assert os.stat(os.path.dirname(get_open_zmq_ipc_path()[6:])).st_mode & 0o777 == 0o700""",
    "private_ranks": """
        from vllm.utils import get_distributed_init_method, get_ip
        with mock.patch("socket.socket") as socket:
            assert get_distributed_init_method(get_ip(), 1).startswith("file:") and not socket.called""",
    "quick_inspection": """
        from vllm import ModelRegistry
        with mock.patch("subprocess.run", side_effect=AssertionError):
            assert ModelRegistry.is_text_generation_model("OPTForCausalLM")""",
    "quiet_start": """
        import subprocess
        assert not subprocess.run([sys.executable, "-c", "import vllm"], capture_output=True, check=True).stdout""",
    "qwen3_5": "like_transformers('moe')",
    "slow_is_not_dead": """
        from tests.support.faults.sitecustomize import SLEEPS
        from tests.support.server import serve
        from tests.support.trees import ROOT, environment
        variables = environment(ROOT / "tests/support/faults", VLLM_ENGINE_ITERATION_TIMEOUT_S="1")
        with serve(tiny.checkpoint("dense"), "--disable-frontend-multiprocessing", env=variables) as server:
            assert server.post("/v1/completions", {"prompt": SLEEPS, "max_tokens": 1}).status_code == 200""",
    "torch_experts": "like_transformers('mixtral')",
    "torch_ops": "like_transformers('gemma2')",
    "tuple_index": """
        import warnings
        warnings.filterwarnings("error", "Using a non-tuple sequence")
        llm = start(tiny.published_fuyu(pathlib.Path(tempfile.mkdtemp())))
        assert_like_transformers(llm, tiny.checkpoint("fuyu"), TEXTS[3:5])""",
    "tune_tiles": """
        os.environ["VLLM_GRAFT_TRITON"] = "1"
        import dataclasses
        from vllm_graft.devices import cpu
        from vllm_graft.devices.tiles import Tile, Tiles
        table = {64: Tiles(Tile(128, 16, 2), Tile(16, 128, 1), Tile(16, 16, 2))}
        cpu.describe = lambda plain=cpu.describe(): dataclasses.replace(plain, tiles=table)
        from vllm_graft.kernels.attention import triton_kernels
        with mock.patch.object(triton_kernels.attend, "run", wraps=triton_kernels.attend.run) as run:
            forms_run(dtype="half")
        launched = {tuple(call.kwargs[name] for name in ("ROWS", "KEYS", "num_warps")) for call in run.call_args_list}
        assert launched == {(128, 16, 2), (16, 128, 1)}

        from vllm.attention.ops import prefix_prefill
        q, cache, one = torch.ones(1, 1, 64).half(), torch.ones(1, 1, 8, 16, 8), torch.ones(1, 1)
        with mock.patch.object(prefix_prefill._fwd_kernel, "run") as run:
            prefix_prefill.context_attention_fwd(q, q, q, q, "auto", cache, cache, one, one, one, one, 1)
        assert (run.call_args.kwargs["BLOCK_M"], run.call_args.kwargs["num_warps"]) == (16, 2)""",
    "version": "import vllm; assert vllm.__version__ == '0.6.3'",
    "xpu_platform": """
        from tests.support import xpu_double
        xpu_double.install()
        from vllm.platforms import current_platform
        from vllm.utils import is_xpu
        assert is_xpu() and not current_platform.has_device_capability(80)""",
}
FEATURES = {"enable_triton", "tune_tiles", "pregathered_attention", "partitioned_decode"}
MARKS = {name: [] if name in FEATURES else [pytest.mark.slow] for name in SYMPTOMS}
MARKS["old_torch"] = [pytest.mark.floor, pytest.mark.skipif(torch.__version__ >= "2.2", reason="shows on torch 2.1")]
pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the symptoms are a CPU's")
on_the_patched_tree = functools.cache(python)  # several patches share a symptom


def test_every_patch_has_a_symptom():
    assert set(SYMPTOMS) == set(SERIES)


@pytest.mark.parametrize("name", [pytest.param(name, marks=MARKS[name]) for name in SYMPTOMS])
def test_it_is_needed_and_works(name, tmp_path):
    tiny.checkpoint("llama")
    code = PRELUDE + textwrap.dedent(SYMPTOMS[name])
    assert (result := on_the_patched_tree(code)).returncode == 0, result.stdout
    assert python(code, tree_without(name, tmp_path).parent).returncode == 1
