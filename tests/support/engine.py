"""Starts engines in this process, and compares their answers with the oracle's."""

import copy
import os
import random
from unittest import mock

import pytest

from tests.support import oracle, tiny
from vllm_graft.engine.drafter import Drafter
from vllm_graft.models.interface import GUESS

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEW_TOKENS = 8


def start(folder, state_slots="", runs_ahead=False, **options):
    """`runs_ahead` overlaps steps as an engine with graphs does."""
    from vllm import LLM

    defaults = {"dtype": "float32", "max_model_len": 1024, "max_num_seqs": 8, "num_gpu_blocks_override": 256}
    with mock.patch.dict(os.environ, VLLM_GRAFT_STATE_SLOTS=str(state_slots)):
        llm = LLM(folder, **defaults | {"swap_space": 0.05} | options)
    if runs_ahead and not llm.llm_engine.stepper.runs_ahead:
        llm.llm_engine.stepper.runs_ahead = True
        pretend_to_replay(llm.llm_engine.model_executor.driver_worker.runner)
    return llm


def pretend_to_replay(runner):
    """Without graphs, the host does for a step's sequels what the device would."""

    def run(plan):
        return type(runner).run(runner, plan)._replace(replayed=all(work.decodes for work in plan.work))

    def run_after(plans, outcome):
        plan = copy.deepcopy(plans[0 if outcome.accepted is None else int(outcome.accepted)])
        for work, token in zip(plan.work, outcome.tokens.tolist(), strict=True):
            work.tokens[0] = max(0, token)
        return runner.run(plan)

    runner.run, runner.run_after = run, run_after


def as_prompt(tokens, pictures=()):
    media = {"multi_modal_data": {"image": [tiny.picture(*picture) for picture in pictures]}} if pictures else {}
    return {"prompt_token_ids": list(tokens), **media}


def generate(llm, prompts, **options):
    from vllm import SamplingParams

    params = SamplingParams(**{"temperature": 0, "max_tokens": NEW_TOKENS, "ignore_eos": True} | options)
    return llm.generate([p if isinstance(p, dict | str) else as_prompt(p) for p in prompts], params, use_tqdm=False)


def own_logprobs(tokens, logprobs):
    return [entry[token].logprob for token, entry in zip(tokens, logprobs, strict=True)]


def assert_like_transformers(llm, folder, cases, count=NEW_TOKENS, scored=False):
    """A case is (tokens, pictures). All run in one batch."""
    options = {"logit_bias": {tiny.IMAGE: -100}} if any(pictures for _, pictures in cases) else {}
    prompts = [as_prompt(*case) for case in cases]
    outputs = generate(llm, prompts, max_tokens=count, logprobs=0, prompt_logprobs=0 if scored else None, **options)
    for (tokens, pictures), output in zip(cases, outputs, strict=True):
        expected, logprobs, prompt_logprobs = oracle.greedy(folder, tokens, count, pictures)
        found = output.outputs[0]
        assert list(found.token_ids) == expected
        assert own_logprobs(expected, found.logprobs) == pytest.approx(logprobs, abs=5e-4)
        if scored:
            found_scores = own_logprobs(output.prompt_token_ids[1:], output.prompt_logprobs[1:])
            assert found_scores == pytest.approx(prompt_logprobs, abs=5e-4)
    return outputs


def drafting(answers):
    """Makes drafts of any length from these sequences. Some are wrong, and some are left to the draft head."""
    rng = random.Random(0)

    def propose(drafter, most):
        known = len(drafter.tokens)
        answer = next((answer for answer in answers if answer[:known] == drafter.tokens), [])
        wrong = [3, GUESS if drafter._head_rates else 4]
        drafts = (answer[known:] + [0] * most)[: rng.choice([most, rng.randint(0, most)])]
        return [token if rng.random() < 0.85 else rng.choice(wrong) for token in drafts]

    return mock.patch.object(Drafter, "propose", propose)


def guessing(count):
    return mock.patch.object(Drafter, "propose", lambda _, most: [GUESS] * min(most, count))


def assert_all_free(llm):
    cache = llm.llm_engine.scheduler.cache
    for pool in (cache.kv.device, cache.kv.host, cache.states.device, cache.states.host):
        assert pool.available == pool.size


TEXTS = [(tiny.words(length, length), ()) for length in (1, 2, 16, 63, 65, 150, 311)]
_MARK = [tiny.IMAGE_START, tiny.IMAGE, tiny.IMAGE_END]
PICTURES = [
    ([*tiny.words(20, 1), *_MARK, *tiny.words(30, 2)], ((200, 130, 1),)),
    ([*tiny.words(20, 1), *_MARK, *tiny.words(30, 2)], ((200, 130, 2),)),  # the same words, another picture
    ([*_MARK, 5, *_MARK, *_MARK, *tiny.words(9, 3)], ((1, 1, 3), (64, 320, 4), (300, 200, 5))),
]


def cases_for(name):
    return TEXTS + PICTURES if name == "vision" else TEXTS
