"""On a GPU every other test runs with Triton and CUDA graphs too. These cover the 16-bit types, over HTTP."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.support import oracle, tiny
from tests.support.server import serve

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
