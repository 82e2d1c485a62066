import pytest
import torch

from tests.support import oracle, tiny
from tests.support.engine import SMOLLM, TEXTS, assert_like_transformers, generate, own_logprobs, start
from vllm_graft.errors import UnsupportedError

pytestmark = pytest.mark.floor


@pytest.mark.parametrize("name", ["llama", "llama3", "mistral", "mixtral", "gemma2", "bloom", "gpt2"])
def test_vllms_decoders(name):
    """Between them: RoPE bases and scaling, a sliding window, experts, a soft cap, ALiBi, learned positions."""
    llm = start(folder := tiny.checkpoint(name), max_num_batched_tokens=70)
    for _ in ("cold", "cached"):
        assert_like_transformers(llm, folder, TEXTS[:6])


def test_a_real_model_cold_chunked_and_cached():
    whole = start(SMOLLM, enable_prefix_caching=False)
    questions = ["What is the capital of France?", "Here is a list: " + "red, green, blue, " * 20 + "Which is first?"]
    template = whole.get_tokenizer().apply_chat_template
    texts = [template([{"role": "user", "content": q}], tokenize=False, add_generation_prompt=True) for q in questions]
    cases = [(whole.get_tokenizer().encode(text), ()) for text in texts]
    assert "Paris" in assert_like_transformers(whole, SMOLLM, cases, 16)[0].outputs[0].text

    chunked = start(SMOLLM, max_num_batched_tokens=29)
    assert_like_transformers(chunked, SMOLLM, cases, 16)
    assert all(output.num_cached_tokens >= 32 for output in assert_like_transformers(chunked, SMOLLM, cases, 16))


def test_an_embedding_model_runs_on_vllms_own_runner():
    llm, prompts = start(folder := tiny.checkpoint("embedder")), [tokens for tokens, _ in TEXTS[:5]]
    outputs = llm.encode([{"prompt_token_ids": prompt} for prompt in prompts], use_tqdm=False)
    for prompt, output in zip(prompts, outputs):
        assert output.outputs.embedding == pytest.approx(oracle.embedding(folder, prompt), abs=1e-4)


@pytest.mark.skipif(torch.cuda.is_available(), reason="vLLM would profile with an image processor, which it lacks")
def test_a_multimodal_model_of_vllms_decodes_on_its_own_runner(tmp_path):
    folder, llm = tiny.checkpoint("fuyu"), start(tiny.published_fuyu(tmp_path))
    assert type(llm.llm_engine).__name__ == "LLMEngine"
    assert_like_transformers(llm, folder, TEXTS[:6])
    assert len(generate(llm, [TEXTS[4][0]], n=2, temperature=1)[0].outputs) == 2  # copies a block


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"enable_lora": True}, "--enable-lora"),
        ({"kv_cache_dtype": "fp8"}, "--kv-cache-dtype"),
        ({"num_scheduler_steps": 4}, "--num-scheduler-steps"),
        ({"pipeline_parallel_size": 2}, "--pipeline-parallel-size"),
        ({"device": "tpu"}, "tpu"),
    ],
)
def test_an_option_that_cannot_work_is_refused_by_name(options, named):
    with pytest.raises(UnsupportedError, match=named):
        start(tiny.checkpoint("llama"), **options)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (
            {
                "quantization_config": {
                    "quant_method": "gptq",
                    "bits": 4,
                    "group_size": 128,
                    "sym": True,
                    "desc_act": False,
                }
            },
            "gptq",
        ),
        ({"quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True}}, "awq"),
        ({"head_dim": 512}, "head sizes up to 256"),
        ({"is_encoder_decoder": True}, "cross-attention"),
    ],
)
def test_a_model_that_cannot_work_is_refused_by_name(tmp_path, change, named):
    with pytest.raises(UnsupportedError, match=named):
        start(tiny.altered("llama", tmp_path, config=lambda config: config | change))


@pytest.mark.floor
@pytest.mark.parametrize("name", ["llama", "vision"])
def test_bfloat16_on_a_cpu_errs_like_transformers(name):
    """Several prompts, since the error of a mixture of experts varies twofold from one to the next."""
    folder, prompts = tiny.checkpoint(name), [tiny.words(100, seed) for seed in range(6)]
    outputs = generate(start(folder, dtype="bfloat16"), prompts, prompt_logprobs=0)
    ours = torch.tensor([own_logprobs(each.prompt_token_ids[1:], each.prompt_logprobs[1:]) for each in outputs])
    exact, theirs = (
        torch.tensor([oracle.prompt_logprobs(folder, prompt, dtype) for prompt in prompts])
        for dtype in ("float32", "bfloat16")
    )
    assert {output.outputs[0].finish_reason for output in outputs} == {"length"}
    assert (ours - exact).abs().mean() < 1.5 * (theirs - exact).abs().mean()
