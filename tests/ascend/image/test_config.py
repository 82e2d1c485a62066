"""What is settled and what is refused at start-up, and that none of it happens with the variable unset."""

import logging
import socket
from unittest import mock

import pytest
import transformers
from vllm import EngineArgs
from vllm.config import CompilationMode, CUDAGraphMode

from tests.ascend.image.engine import SMALL, generate, greedy, runner_of, start, tokens, words


def configured(model, **options):
    return EngineArgs(model, **SMALL | options).create_engine_config()


@pytest.fixture(params=[True, False], ids=["on", "off"])
def switched_on(request, monkeypatch):
    if not request.param:
        monkeypatch.delenv("VLLM_USE_V2_MODEL_RUNNER")
    return request.param


def test_eager_mode_and_one_grammar_backend(tiny, switched_on):
    config = configured(tiny)
    eager = [
        config.model_config.enforce_eager,
        config.compilation_config.mode == CompilationMode.NONE,
        config.compilation_config.cudagraph_mode == CUDAGraphMode.NONE,
    ]
    assert [*eager, config.structured_outputs_config.backend == "guidance"] == [switched_on] * 4


FLAGS = {
    "speculative decoding": {
        "speculative_config": {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 2}
    },
    "LoRA": {"enable_lora": True},
    "pipeline parallelism": {"pipeline_parallel_size": 2},
    "data parallelism": {"data_parallel_size": 2},
    "context parallelism": {"decode_context_parallel_size": 2, "tensor_parallel_size": 4},
    "sequence parallelism": {"compilation_config": {"pass_config": {"enable_sp": True}}},
    "--nnodes": {"nnodes": 2, "tensor_parallel_size": 2},
    "--distributed-executor-backend external_launcher": {"distributed_executor_backend": "external_launcher"},
    "--worker-cls": {"worker_cls": "some.Worker"},
    "--kv-transfer-config": {"kv_transfer_config": {"kv_connector": "SharedStorageConnector", "kv_role": "kv_both"}},
    "--kv-offloading-size": {"kv_offloading_size": 1},
    "--kv-cache-dtype": {"kv_cache_dtype": "fp8"},
    "--kv-cache-memory-bytes": {"kv_cache_memory_bytes": 1 << 20},
    "--cpu-offload-gb": {"cpu_offload_gb": 1},
    "--block-size": {"block_size": 16},
    "--enable-prompt-embeds": {"enable_prompt_embeds": True},
    "--enable-sleep-mode": {"enable_sleep_mode": True},
    "--logits-processors": {"logits_processors": ["some:Processor"]},
    "--logprobs-mode processed_logprobs": {"logprobs_mode": "processed_logprobs"},
    "dump_config in --additional-config": {"additional_config": {"dump_config": "a", "refresh": True}},
    "pooling models": {"runner": "pooling"},
}
MODELS = {
    "mixture-of-experts": ("MixtralForCausalLM", transformers.MixtralConfig()),
    "latent attention": ("DeepseekV3ForCausalLM", transformers.DeepseekV3Config()),
    "Mamba": ("MambaForCausalLM", transformers.MambaConfig()),
    "multimodal": ("LlavaForConditionalGeneration", transformers.LlavaConfig()),
    "ALiBi": ("BloomForCausalLM", transformers.BloomConfig()),
    "capped attention": ("Gemma2ForCausalLM", transformers.Gemma2Config()),
    "quantized weights": (
        "LlamaForCausalLM",
        transformers.LlamaConfig(quantization_config={"quant_method": "compressed-tensors", "config_groups": {}}),
    ),
    "sliding window of 256": ("MistralForCausalLM", transformers.MistralConfig(sliding_window=256)),
}


@pytest.mark.parametrize("name", FLAGS)
def test_a_flag_is_refused_by_name(tiny, name):
    with mock.patch.dict("os.environ", RANK="0"), pytest.raises(ValueError, match=f"does not support [^.]*{name}"):
        configured(tiny, **FLAGS[name])


@pytest.mark.parametrize("name", MODELS)
def test_a_model_is_refused_by_name(inspected_here, tmp_path, name):
    architecture, config = MODELS[name]
    config.architectures = [architecture]
    config.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=f"does not support [^.]*{name}"):
        configured(str(tmp_path), dtype="bfloat16")


def test_a_variable_and_a_chip_are_refused_by_name(tiny, monkeypatch):
    from vllm_ascend import utils

    monkeypatch.setenv("VLLM_ASCEND_ENABLE_PREFETCH_MLP", "1")
    monkeypatch.setattr(utils, "_ascend_device_type", utils.AscendDeviceType._310P)
    with pytest.raises(ValueError, match="the chip 310P; VLLM_ASCEND_ENABLE_PREFETCH_MLP"):
        configured(tiny)


def test_the_servers_defaults(switched_on):
    from vllm.entrypoints.openai.cli_args import make_arg_parser
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    args = make_arg_parser(FlexibleArgumentParser()).parse_args([])
    assert (args.host, args.allowed_origins) == (("127.0.0.1", []) if switched_on else (None, ["*"]))


def test_the_ranks_address(switched_on):
    from vllm.utils.network_utils import get_distributed_init_method, get_ip

    with mock.patch.object(socket, "socket") as opened:
        get_ip()
    assert opened.called != switched_on
    assert get_distributed_init_method("127.0.0.1", 1).startswith("file:" if switched_on else "tcp:")


def test_calls_out(switched_on, monkeypatch):
    from vllm.multimodal.utils import MediaConnector
    from vllm.usage import usage_lib

    for name in ("DO_NOT_TRACK", "VLLM_DO_NOT_TRACK", "VLLM_NO_USAGE_STATS"):
        monkeypatch.delenv(name, raising=False)
    assert usage_lib.is_usage_stats_enabled() != switched_on
    connector = MediaConnector(connection=mock.Mock(**{"get_bytes.side_effect": ValueError("fetched")}))
    with pytest.raises(ValueError, match="no URL is fetched" if switched_on else "^fetched"):
        connector.fetch_image("http://127.0.0.1/a.png")


@pytest.fixture
def llm(tiny, switched_on, monkeypatch):
    monkeypatch.setenv("VLLM_HOST_IP", "127.0.0.1")
    monkeypatch.setattr("vllm.usage.usage_lib._USAGE_STATS_ENABLED", False)
    return start(tiny, enforce_eager=True)


def test_the_variable_picks_the_runner(llm, tiny, switched_on):
    assert type(runner_of(llm)).__name__ == ("AscendRunner" if switched_on else "NPUModelRunner")
    assert tokens(llm, [words(70)]) == [greedy(tiny, words(70))]
    if not switched_on:  # the plugin's own runner reads it, so it is not refused
        assert generate(llm, [words(3)], bad_words=["no"])[0].finished


def test_a_failed_step_logs_nothing_that_clients_sent(llm, switched_on, monkeypatch, caplog):
    monkeypatch.setattr(logging.getLogger("vllm"), "propagate", True)
    monkeypatch.setattr(runner_of(llm), "execute_model", mock.Mock(side_effect=ZeroDivisionError))
    with pytest.raises(ZeroDivisionError):
        generate(llm, [words(9)], stop="a secret")
    assert ("a secret" in caplog.text) != switched_on
