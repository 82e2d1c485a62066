import os

import pytest

os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # so that a test can look into the runner


@pytest.fixture(scope="session")
def inspected_here():
    """vLLM would start a process, for several seconds, to look at each architecture."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("vllm.model_executor.models.registry._run_in_subprocess", lambda function: function())
        yield


@pytest.fixture(scope="session")
def tiny(tmp_path_factory, inspected_here):
    """A random Qwen3 with SmolLM2's tokenizer. Its head size of 128 takes the plugin's other rotary op."""
    import torch
    import transformers

    folder = tmp_path_factory.mktemp("tiny")
    tokenizer = transformers.AutoTokenizer.from_pretrained(os.environ["SMOLLM2"])
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.Qwen3Config(
        len(tokenizer), **sizes, num_hidden_layers=2, initializer_range=0.5, eos_token_id=tokenizer.eos_token_id
    )
    torch.manual_seed(0)
    transformers.Qwen3ForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)
