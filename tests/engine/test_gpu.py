"""On a GPU every other test runs with Triton and CUDA graphs too. These cover the 16-bit types, and real widths."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import transformers

from tests.support import oracle, shapes, tiny
from tests.support.engine import drafting, generate, own_logprobs, start
from tests.support.forms import DEVICE
from tests.support.server import serve
from vllm_graft.kernels.ops import Ops
from vllm_graft.models import qwen_config
from vllm_graft.models.checkpoint import RandomCheckpoint
from vllm_graft.models.qwen import Qwen

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", ["wide", "moe"])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_the_server_with_triton_and_graphs_agrees_with_transformers(name, dtype):
    folder, prompts = tiny.checkpoint(name), [tiny.words(length, 1) for length in (5, 300, 1300)]
    flags = "--max-model-len 4096 --max-num-batched-tokens 1024 --max-num-seqs 8 --num-gpu-blocks-override 1024"
    with (
        serve(folder, "--dtype", dtype, "--return-tokens-as-token-ids", *flags.split()) as server,
        ThreadPoolExecutor() as pool,
    ):
        options = {"model": "llm", "max_tokens": 64, "logprobs": 0, "seed": 1, "extra_body": {"ignore_eos": True}}
        answers = list(pool.map(lambda prompt: server.client().completions.create(prompt=prompt, **options), prompts))
        assert "Attention: Triton" in server.log
        assert "CUDA graphs" in server.log

    ours, exact, theirs = [], [], []
    for prompt, answer in zip(prompts, answers):
        logprobs = answer.choices[0].logprobs
        tokens = prompt + [int(token.removeprefix("token_id:")) for token in logprobs.tokens]
        ours += logprobs.token_logprobs
        exact += oracle.prompt_logprobs(folder, tokens, "float32")[-64:]
        theirs += oracle.prompt_logprobs(folder, tokens, "bfloat16")[-64:]
    error, allowed = ((torch.tensor(found) - torch.tensor(exact)).abs().mean() for found in (ours, theirs))
    print(f"{name}, {dtype}: mean logprob error {error:.4f}; of Transformers in bfloat16: {allowed:.4f}")
    assert error < (0.5 if dtype == "float16" else 1.5) * allowed


@pytest.mark.parametrize(("shape", "ranks"), [("whole", 1), ("whole", 4), ("27b", 1)])
def test_loading_leaves_few_holes_in_memory(shape, ranks):
    def holes():
        return torch.cuda.memory_reserved() - torch.cuda.memory_allocated()

    torch.cuda.empty_cache()
    config = qwen_config.from_json(shapes.SHAPES[shape] | {"num_hidden_layers": 8, "vocab_size": 1024}, None, None).text
    holes_before, before = holes(), torch.cuda.memory_allocated()
    model = Qwen(RandomCheckpoint([], DEVICE, torch.bfloat16, 0, ranks), config, 16, None, Ops(), False)
    assert holes() - holes_before < 0.04 * (torch.cuda.memory_allocated() - before), model


def test_a_step_that_lacks_memory_outside_torch_gets_torchs_reserve(monkeypatch):
    llm, prompts = start(tiny.checkpoint("moe")), [tiny.words(20, 0)]
    expected = generate(llm, prompts)[0].outputs[0].token_ids
    runner = llm.llm_engine.model_executor.driver_worker.runner
    torch.empty(1 << 30, dtype=torch.uint8, device=DEVICE)
    run, reserved = runner.run, torch.cuda.memory_reserved()

    def greedy_library(plan):
        if torch.cuda.memory_reserved() >= reserved:
            raise RuntimeError("CUDA error: out of memory")
        return run(plan)

    monkeypatch.setattr(runner, "run", greedy_library)
    assert generate(llm, prompts)[0].outputs[0].token_ids == expected


@torch.no_grad()
def test_three_layers_of_the_real_widths_agree_with_the_torch_forms_and_with_transformers(tmp_path):
    kinds = {"num_hidden_layers": 3, "layer_types": ["linear_attention", "full_attention", "linear_attention"]}
    config = transformers.Qwen3_5MoeTextConfig(**shapes.SHAPES["whole"] | kinds | {"vocab_size": 32_768})
    torch.manual_seed(0)
    with DEVICE:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    tiny.randomise(model)
    model.save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)

    sizes = {"dtype": "bfloat16", "max_model_len": 2048, "state_slots": 48, "num_gpu_blocks_override": 1024}
    llm, prompts = start(str(tmp_path), **sizes), [tiny.words(n, n) for n in (1300, 5, 300, 77, 20, 600)]
    options = {"max_tokens": 48, "logprobs": 0, "temperature": 1.0, "seed": 0}
    outputs = generate(llm, prompts[:1], **options) + generate(llm, prompts[1:], **options)
    with drafting([out.prompt_token_ids + list(out.outputs[0].token_ids) for out in outputs]):
        outputs += [generate(llm, [prompt], **options)[0] for prompt in prompts[:3]]
    assert llm.llm_engine.scheduler.accepted
    texts = [out.prompt_token_ids + list(out.outputs[0].token_ids) for out in outputs]
    found = {"Triton": [own_logprobs(text[-48:], out.outputs[0].logprobs) for text, out in zip(texts, outputs)]}
    with mock.patch("vllm.triton_utils.HAS_TRITON", False):
        scored = generate(start(str(tmp_path), **sizes), texts, max_tokens=1, prompt_logprobs=0)
    found["torch"] = [own_logprobs(text[-48:], out.prompt_logprobs[-48:]) for text, out in zip(texts, scored)]

    def by_transformers(text):
        tokens = torch.tensor([text], device=DEVICE)
        logprobs = model(tokens[:, :-1], logits_to_keep=48).logits[0].float().log_softmax(-1)
        return logprobs.gather(1, tokens[:, -48:].T)[:, 0].tolist()

    found["Transformers"] = list(map(by_transformers, texts))
    model.float().set_experts_implementation("eager")
    exact = torch.tensor(list(map(by_transformers, texts)))
    errors = {name: (torch.tensor(each) - exact).abs().mean().item() for name, each in found.items()}
    between = (torch.tensor(found["Triton"]) - torch.tensor(found["torch"])).abs().mean().item()
    print(f"mean logprob errors against float32: {errors}; between our two forms: {between}")
    assert max(errors["Triton"], errors["torch"], between) < 1.5 * errors["Transformers"]
