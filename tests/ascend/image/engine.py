"""An engine in this process, and Transformers as its oracle."""

import functools
import random

import torch
import transformers

# The cache has room for four blocks of 128 tokens: vLLM keeps one more to itself.
SMALL = {
    "dtype": "float32",
    "max_model_len": 512,
    "max_num_batched_tokens": 64,
    "max_num_seqs": 4,
    "num_gpu_blocks_override": 5,
}


def start(model, **options):
    from vllm import LLM

    return LLM(model, **SMALL | options)


def runner_of(llm):
    return llm.llm_engine.model_executor.driver_worker.worker.model_runner


def words(count, seed=0):
    return random.Random(seed).choices(range(100, 40_000), k=count)


def generate(llm, prompts, *each, **options):
    """Greedy unless told otherwise. `each` has further options for each prompt."""
    from vllm import SamplingParams

    params = [SamplingParams(**{"temperature": 0} | options | own) for own in each or [{}] * len(prompts)]
    return llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params, use_tqdm=False)


def tokens(*arguments, **options):
    return [list(result.outputs[0].token_ids) for result in generate(*arguments, **options)]


@functools.cache
def oracle(model):
    return transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)


@torch.no_grad()
def logprobs(model, prompt):
    return oracle(model)(torch.tensor([prompt])).logits[0].log_softmax(-1)


def greedy(model, prompt, count=16, **options):
    ids = torch.tensor([prompt])
    options |= {"attention_mask": torch.ones_like(ids), "do_sample": False, "max_new_tokens": count}
    return oracle(model).generate(ids, **options)[0, len(prompt) :].tolist()
