import pytest
import torch

from tests.support import oracle, tiny
from tests.support.engine import (
    PICTURES,
    TEXTS,
    as_prompt,
    assert_all_free,
    assert_like_transformers,
    cases_for,
    generate,
    own_logprobs,
    start,
)
from vllm_graft.errors import GraftError

pytestmark = pytest.mark.floor
each_model = pytest.mark.parametrize("name", ["dense", "moe", "vision"])


@each_model
def test_whole_and_alone(name):
    llm = start(folder := tiny.checkpoint(name), enable_prefix_caching=False)
    for case in cases_for(name):
        assert_like_transformers(llm, folder, [case], scored=True)


@each_model
@pytest.mark.parametrize("chunk", [7, 37, 129, 2048])
def test_batched_in_chunks_cold_then_cached(name, chunk):
    llm, cases = start(folder := tiny.checkpoint(name), max_num_batched_tokens=chunk), cases_for(name)
    assert_like_transformers(llm, folder, cases)
    for output in assert_like_transformers(llm, folder, cases):
        assert output.num_cached_tokens == (len(output.prompt_token_ids) - 1) // 16 * 16
    assert_like_transformers(llm, folder, cases, scored=True)
    assert_all_free(llm)


@each_model
@pytest.mark.parametrize("caching", [True, False])
def test_after_preemption(name, caching):
    options = {"num_gpu_blocks_override": 11, "max_model_len": 176, "enable_prefix_caching": caching}
    llm = start(folder := tiny.checkpoint(name), max_num_batched_tokens=50, **options)
    assert_like_transformers(llm, folder, [*TEXTS[2:5], *(PICTURES if name == "vision" else [])], count=40)
    assert llm.llm_engine.scheduler.preemptions
    assert_all_free(llm)


def test_only_layers_that_attend_have_kv():
    runner = start(tiny.checkpoint("moe")).llm_engine.model_executor.driver_worker.runner
    assert (len(runner.kv.tensors[0]), len(runner.states.tensors[0])) == (2, 3)


def test_the_published_layout_under_the_text_name(tmp_path):
    folder = tiny.altered(
        "vision", tmp_path, config=lambda config: config | {"architectures": ["Qwen3_5MoeForCausalLM"]}
    )
    assert_like_transformers(start(folder), tiny.checkpoint("vision"), PICTURES)


def test_without_vision_weights_text_works_and_images_are_refused(tmp_path):
    llm = start(tiny.altered("vision", tmp_path, lambda found: {k: v for k, v in found.items() if "visual" not in k}))
    assert_like_transformers(llm, tiny.checkpoint("vision"), TEXTS)
    with pytest.raises(ValueError, match="takes no image input"):
        generate(llm, [as_prompt(*PICTURES[0])])


@pytest.mark.parametrize(
    "tensor", ["layers.2.linear_attn.A_log", "layers.1.mlp.experts.down_proj", "blocks.1.attn.qkv.bias"]
)
def test_a_missing_or_misshapen_tensor_is_named(tmp_path, tensor):
    with pytest.raises(GraftError, match=f"lacks the tensor .*{tensor}"):
        start(tiny.altered("vision", tmp_path, lambda found: {k: v for k, v in found.items() if tensor not in k}))
    with pytest.raises(GraftError, match=f"{tensor} has the shape"):
        start(
            tiny.altered("vision", tmp_path, lambda found: {k: v[1:] if tensor in k else v for k, v in found.items()})
        )


def test_a_truncated_file_is_named(tmp_path):
    folder, weights = tiny.altered("moe", tmp_path), tmp_path / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(GraftError, match=r"model\.safetensors is damaged"):
        start(folder)


def test_random_weights_give_finite_logits():
    outputs = generate(start(tiny.checkpoint("vision"), load_format="dummy"), [as_prompt(*PICTURES[2])])
    assert outputs[0].outputs[0].finish_reason == "length"


def _enlarged(tensors):
    """Residuals whose squares, and recurrent read-outs that themselves, are far beyond float16."""
    for key, weight in tensors.items():
        if key.endswith(("embed_tokens.weight", "out_proj.weight", "o_proj.weight", "down_proj.weight")):
            weight *= 2000
        elif key.endswith("in_proj_qkv.weight"):
            weight *= 3000
        elif key.endswith("conv1d.weight"):
            weight *= 1000
    return {key: weight.bfloat16() for key, weight in tensors.items()}


@pytest.mark.skipif(torch.__version__ < "2.2", reason="this torch has no float16 matmul on a CPU")
@pytest.mark.parametrize("change", [None, _enlarged])
def test_float16_is_as_close_to_float32_as_transformers_in_bfloat16(tmp_path, change):
    folder, prompt = tiny.altered("moe", tmp_path, change), tiny.words(3000, 0)
    exact, theirs = (torch.tensor(oracle.prompt_logprobs(folder, prompt, dtype)) for dtype in ("float32", "bfloat16"))
    (output,) = generate(start(folder, dtype="half", max_model_len=4096), [prompt], prompt_logprobs=0)
    ours = torch.tensor(own_logprobs(prompt[1:], output.prompt_logprobs[1:]))
    print(f"error in float16: {(ours - exact).norm():.3f}; of Transformers in bfloat16: {(theirs - exact).norm():.3f}")
    assert output.outputs[0].finish_reason == "length"
    assert (ours - exact).norm() <= (theirs - exact).norm()
