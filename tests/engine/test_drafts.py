"""Speculative decoding gives more tokens a step, and the same tokens."""

import collections
import random
from unittest import mock

import numpy as np
import pytest
import torch

from tests.support import oracle, talker, tiny
from tests.support.engine import TEXTS, assert_all_free, assert_like_transformers, drafting, generate, guessing, start
from vllm_graft.engine import sampler
from vllm_graft.engine.drafter import MOST_DRAFTS, Drafter
from vllm_graft.errors import UnsupportedError
from vllm_graft.models.interface import GUESS

pytestmark = pytest.mark.floor
PROMPTS = [tokens for tokens, _ in TEXTS[1:6]]


def tokens_of(outputs):
    return [list(choice.token_ids) for output in outputs for choice in output.outputs]


@pytest.mark.parametrize("name", ["dense", "vision", "llama", "mistral"])
@pytest.mark.parametrize("batch", [1, 3])
def test_right_and_wrong_drafts_give_transformers_tokens_cold_and_cached(name, batch):
    llm, cases = start(folder := tiny.checkpoint(name), max_num_seqs=batch, max_num_batched_tokens=40), TEXTS[:5]
    answers = [tokens + oracle.greedy(folder, tokens, 40, ())[0] for tokens, _ in cases]
    with drafting(answers):
        assert_like_transformers(llm, folder, cases, count=40)
        for answer in answers:  # resumes from a state that was kept between drafts
            (output,) = assert_like_transformers(llm, folder, [([*answer, 7], ())])
            assert output.num_cached_tokens == (len(answer) - 1) // 16 * 16
    scheduler = llm.llm_engine.scheduler
    assert 50 < scheduler.accepted < scheduler.drafted
    assert_all_free(llm)


@pytest.mark.parametrize(("name", "batch", "guesses"), [("vision", 1, 2), ("vision", 3, 0), ("llama", 3, 0)])
def test_a_step_that_starts_before_the_last_is_read_gives_transformers_tokens(name, batch, guesses):
    llm, prompts = start(folder := tiny.checkpoint(name), max_num_seqs=batch, runs_ahead=True), PROMPTS[:4]
    runner = llm.llm_engine.model_executor.driver_worker.runner
    answers = [oracle.greedy(folder, prompt, 40, ())[0] for prompt in prompts]
    ends = [answer[: answer.index(answers[0][25]) + 1] if answers[0][25] in answer else answer for answer in answers]
    with guessing(guesses), mock.patch.object(runner, "run_after", wraps=runner.run_after) as run_after:
        assert tokens_of(generate(llm, prompts, max_tokens=40, stop_token_ids=[answers[0][25]])) == ends
        for prompt, answer in zip(prompts, ends):  # from the state that was kept at the last block's edge
            (output,) = assert_like_transformers(llm, folder, [([*prompt, *answer, 7], ())])
            assert output.num_cached_tokens == (len(prompt + answer) - 1) // 16 * 16
    assert run_after.call_count > 20
    assert_all_free(llm)


def _every_other_token(tokens, logits):
    return logits.index_fill(0, torch.arange(len(tokens) % 2, 256, 2, device=logits.device), -torch.inf)


@pytest.fixture(scope="module")
def with_and_without():
    return start(tiny.checkpoint("vision"), max_num_seqs=2, runs_ahead=True), start(
        tiny.checkpoint("vision"), num_speculative_tokens=0
    )


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0.8, "top_k": 20, "top_p": 0.9, "min_p": 0.01, "n": 2},
        {"presence_penalty": 1.5, "frequency_penalty": 0.5, "repetition_penalty": 1.3},
        {"logit_bias": {5: 4.0}, "allowed_token_ids": range(40), "stop_token_ids": [5], "min_tokens": 9},
        {"logits_processors": [_every_other_token]},
        {"allowed_token_ids": range(64, 68), "stop": ["abc", "dd"]},
        {"guided_decoding": "([a-f]{3}-[0-9]{2} ){5}", "ignore_eos": False},
        {"max_tokens": 3},
    ],
    ids=lambda options: next(iter(options)),
)
def test_a_seeded_request_is_the_same_with_drafts_as_without(with_and_without, options):
    from vllm.sampling_params import GuidedDecodingParams

    options = {"temperature": 1.0, "seed": 3, "max_tokens": 30, "logprobs": 1} | options
    kinds = {"guided_decoding": lambda regex: GuidedDecodingParams(regex=regex), "allowed_token_ids": list}
    options |= {name: make(options[name]) for name, make in kinds.items() if name in options}
    llm, plain = with_and_without
    expected, before = generate(plain, PROMPTS, **options), llm.llm_engine.scheduler.accepted
    with drafting([out.prompt_token_ids + list(choice.token_ids) for out in expected for choice in out.outputs]):
        found = generate(llm, PROMPTS, **options)
    assert tokens_of(found) == tokens_of(expected)
    for ours, theirs in zip(
        *([choice for each in outputs for choice in each.outputs] for outputs in (found, expected))
    ):
        assert (ours.text, ours.finish_reason) == (theirs.text, theirs.finish_reason)
        assert ours.cumulative_logprob == pytest.approx(theirs.cumulative_logprob, abs=5e-3)
    assert llm.llm_engine.scheduler.accepted > before
    assert not plain.llm_engine.scheduler.drafted
    assert_all_free(llm)


def _chi_square(llm, folder):
    """Of four tokens, with drafts among them, against Transformers' chances. 15 degrees of freedom."""
    prompt, allowed, seen = tiny.words(5, 0), [43, 53], collections.Counter()
    with mock.patch.object(Drafter, "propose", lambda _, most: [53] * most):
        for _ in range(4):
            outputs = generate(llm, [prompt], temperature=1.5, n=100, max_tokens=4, allowed_token_ids=allowed)
            seen.update(map(tuple, tokens_of(outputs)))
    expected = {tokens: 400 * chance for tokens, chance in oracle.chances(folder, prompt, allowed, 4, 1.5).items()}
    return sum((seen[tokens] - count) ** 2 / count for tokens, count in expected.items())


def test_unseeded_sampling_keeps_its_distribution_and_would_not_with_a_broken_rule():
    llm = start(folder := tiny.checkpoint("llama"), max_num_seqs=1)
    assert _chi_square(llm, folder) < 37.7  # passed by chance once in 1,000
    assert llm.llm_engine.scheduler.accepted > 100
    with mock.patch.object(sampler, "accepts", lambda draft, drawn: (draft == drawn) | True):
        assert _chi_square(llm, folder) > 37.7


@pytest.mark.parametrize("chunk", [7, 512])
def test_the_draft_head_guesses_as_its_reference_does_cold_and_cached(chunk):
    llm, prompt = start(folder := tiny.checkpoint("vision"), max_num_batched_tokens=chunk), tiny.words(50, 0)
    runner, steps = llm.llm_engine.model_executor.driver_worker.runner, []

    def noted(plan, run=runner.run):
        steps.append((plan.work[0], (output := run(plan)).tokens.tolist()))
        return output

    def noted_after(plans, outcome, run_after=runner.run_after):
        work = plans[0 if outcome.accepted is None else int(outcome.accepted)].work[0]
        steps.append((work, (output := run_after(plans, outcome)).tokens.tolist()))
        return output

    with guessing(3), mock.patch.multiple(runner, run=noted, run_after=noted_after):
        answer, again = (tokens_of(generate(llm, [prompt], max_tokens=20))[0] for _ in range(2))
    guessed = [(work.position, tokens[1:]) for work, tokens in steps if work.drafts == 3]
    assert (answer == again, len(guessed) > 20) == (True, True)
    for position, drafts in guessed:
        assert drafts == oracle.guesses(folder, (prompt + answer)[: position + 1], 3)


@pytest.mark.parametrize("runs_ahead", [False, True])
def test_a_trained_head_saves_most_steps(runs_ahead):
    llm = start(talker.checkpoint(), runs_ahead=runs_ahead)
    prompt = llm.get_tokenizer().apply_chat_template(
        [talker.user("Tell a story.")], tokenize=False, add_generation_prompt=True
    )
    (output,) = generate(llm, [prompt], max_tokens=200, ignore_eos=False)
    scheduler, tokens = llm.llm_engine.scheduler, len(output.outputs[0].token_ids)
    print(f"{scheduler.accepted} of {scheduler.drafted} drafts accepted, for {tokens} tokens")
    assert output.outputs[0].text.endswith(talker.STORY)
    assert scheduler.accepted > 0.5 * tokens
    assert_all_free(llm)


def _cost(tokens, has_head, head_rate=0.0):
    """Of producing all but the first 100 of `tokens`, as a share of one plain step for each."""
    rng, made, cost = random.Random(0), tokens[:100], 0
    drafter = Drafter(made, len(tokens), has_head, cost=0.25)
    while len(made) < len(tokens):
        drafts = drafter.propose(min(MOST_DRAFTS, len(tokens) - len(made) - 1))
        right = [
            rng.random() < head_rate if d == GUESS else d == token for d, token in zip(drafts, tokens[len(made) :])
        ]
        accepted = [*right, False].index(False)
        made += tokens[len(made) : len(made) + accepted + 1]
        drafter.learn(drafts, accepted) if drafts else None
        cost += 1 + 0.25 * len(drafts) + 0.1 * drafts.count(GUESS)
    return cost / (len(tokens) - 100)


@pytest.mark.parametrize("words", [3, 12, 1000])
def test_bad_drafts_cost_little(words):
    assert _cost(np.random.default_rng(0).integers(words, size=300).tolist(), has_head=True) < 1.04


def test_good_drafts_are_taken_up():
    text = np.random.default_rng(0).integers(1000, size=300).tolist()
    assert _cost(text[:100] * 3, has_head=False) < 0.4
    assert _cost(text, has_head=True, head_rate=0.85) < 0.72


@pytest.mark.parametrize("options", [{"num_speculative_tokens": 8}, {"speculative_model": "another/model"}])
def test_other_kinds_of_speculation_are_refused(options):
    with pytest.raises(UnsupportedError, match="speculative"):
        start(tiny.checkpoint("vision"), **options)


def test_the_head_is_not_loaded_when_only_copies_are_asked_for_or_memory_is_short():
    def has_head(**options):
        return bool(
            start(tiny.checkpoint("vision"), **options).llm_engine.model_executor.driver_worker.runner.model.carried
        )

    assert (has_head(), has_head(speculative_model="[ngram]")) == (True, False)
    with mock.patch("vllm_graft.engine.worker.Ranks.least", return_value=2_700_000):
        assert not has_head(num_gpu_blocks_override=None)
