"""Sampling, logprobs and refusals, on one engine."""

import collections
import json
import math

import pytest
import torch
from vllm import PoolingParams, SamplingParams
from vllm.sampling_params import StructuredOutputsParams

from tests.ascend.image.engine import generate, greedy, logprobs, runner_of, start, tokens, words

PROMPT = words(9)


@pytest.fixture(scope="module")
def llm(tiny):
    return start(tiny, max_num_seqs=32, num_gpu_blocks_override=33, async_scheduling=True)


def test_greedy_tokens(llm, tiny):
    prompts = [words(length, length) for length in (1, 64, 65, 127, 129)]
    assert tokens(llm, prompts) == [greedy(tiny, prompt) for prompt in prompts]
    assert type(runner_of(llm)).__name__ == "AscendRunner"


@pytest.mark.parametrize("options", [{"top_k": 4}, {"top_k": 4, "temperature": 3}, {"top_p": 0.9}, {"min_p": 0.2}])
def test_draws_follow_the_distribution(llm, tiny, options):
    options = {"temperature": 0.7} | options
    shares, ids = (logprobs(tiny, PROMPT)[-1] / options["temperature"]).softmax(-1).sort(descending=True)
    kept = (shares.cumsum(0) - shares < options.get("top_p", 2)) & (shares >= shares[0] * options.get("min_p", 0))
    count = min(int(kept.sum()), options.get("top_k", len(kept)))
    wanted = dict(zip(ids[:count].tolist(), (shares[:count] / shares[:count].sum()).tolist()))
    drawn = collections.Counter(each for (each,) in tokens(llm, [PROMPT] * 200, max_tokens=1, **options))
    assert len(drawn) > 1 and set(drawn) <= set(wanted)
    assert all(abs(drawn[token] / 200 - share) < 4 * math.sqrt(share / 200) for token, share in wanted.items())


def test_a_seed_gives_the_same_tokens_in_any_batch(llm):
    (alone,) = tokens(llm, [PROMPT], seed=-7, temperature=2)
    _, same, other = tokens(llm, [words(60), PROMPT, PROMPT], {}, {"seed": -7}, {"seed": 8}, temperature=2)
    assert alone == same != other
    uniform = {"allowed_token_ids": list(range(100, 200)), "temperature": 1000}
    assert len(set(tokens(llm, [PROMPT], seed=1, **uniform)[0])) > 8  # each position has noise of its own


def test_bias_and_allowed_tokens_touch_only_their_request(llm, tiny):
    order = logprobs(tiny, PROMPT)[-1].argsort(descending=True).tolist()
    each = [
        {"logit_bias": {order[0]: -100}},
        {},
        {"logit_bias": {order[-1]: math.inf}},
        {"allowed_token_ids": [order[9], order[5]]},
        {"allowed_token_ids": [order[9], order[5]], "logit_bias": {order[9]: 50, order[0]: 100}},
    ]
    assert tokens(llm, [PROMPT] * 5, *each, max_tokens=1) == [[order[rank]] for rank in (1, 0, -1, 5, 9)]
    assert tokens(llm, [PROMPT] * 5, max_tokens=1) == [[order[0]]] * 5  # in the same slots


def test_frequency_and_presence_penalties(llm, tiny):
    allowed, text = [500, 501, 502], list(PROMPT)
    for _ in range(12):
        counts = torch.tensor([text[len(PROMPT) :].count(token) for token in allowed])
        text.append(allowed[(logprobs(tiny, text)[-1, allowed] - 2 * counts + 1.5 * (counts > 0)).argmax()])
    each = [{"frequency_penalty": 2, "presence_penalty": -1.5}, {}]
    penalised, plain = tokens(llm, [PROMPT] * 2, *each, allowed_token_ids=allowed, max_tokens=12)
    assert penalised == text[len(PROMPT) :] != plain


def test_min_tokens_holds_back_the_end(llm):
    end = llm.get_tokenizer().eos_token_id
    (output,) = tokens(llm, [words(70)], logit_bias={end: 100}, min_tokens=3, stop_token_ids=[-1, 10**9])
    assert (len(output), output.index(end)) == (4, 3)


def assert_scores(found, row, token, count):
    best = row.topk(count).indices.tolist()
    assert set(found) == {token, *best}
    for each, entry in found.items():
        assert entry.logprob == pytest.approx(row[each].item(), abs=1e-3)
        assert entry.rank == pytest.approx((row > row[each]).sum().item() + 1, rel=2e-3)


def test_logprobs_are_the_models_own(llm, tiny):
    each = [{"logprobs": 3}, {"logprobs": 0, "top_k": 5}, {}]
    *scored, plain = generate(llm, [PROMPT] * 3, *each, temperature=4, repetition_penalty=2, max_tokens=5)
    assert plain.outputs[0].logprobs is None
    for count, (output,) in zip((3, 0), (result.outputs for result in scored)):
        rows = logprobs(tiny, PROMPT + output.token_ids[:-1])[len(PROMPT) - 1 :]
        for found, row, token in zip(output.logprobs, rows, output.token_ids, strict=True):
            assert_scores(found, row, token, count)


@pytest.mark.parametrize("lengths", [[1], [64], [65], [9, 200, 30]], ids=str)
def test_prompt_logprobs(llm, tiny, lengths, monkeypatch):
    monkeypatch.setattr("vllm_graft.ascend.runner._SCORED_ROWS", 24)
    prompts = [words(length, length) for length in lengths]
    for prompt, result in zip(prompts, generate(llm, prompts, prompt_logprobs=2, max_tokens=3)):
        assert result.prompt_logprobs[0] is None
        for found, row, token in zip(result.prompt_logprobs[1:], logprobs(tiny, prompt)[:-1], prompt[1:], strict=True):
            assert_scores(found, row, token, 2)


def test_output_formats_of_any_kind_on_one_engine(llm, tiny):
    schema = {"type": "object", "properties": {"n": {"enum": [1, 2]}}, "required": ["n"], "additionalProperties": False}
    formats = [
        {"choice": ["yes", "no"]},
        {"json": schema},
        {"json": {"type": "integer", "multipleOf": 5, "maximum": 9, "minimum": 1}},
    ]
    each = [{}, *({"structured_outputs": StructuredOutputsParams(**one)} for one in formats)]
    free, choice, whole, five = (result.outputs[0] for result in generate(llm, [PROMPT] * 4, *each, max_tokens=200))
    assert free.token_ids[:16] == greedy(tiny, PROMPT)
    assert choice.text in ("yes", "no") and json.loads(whole.text)["n"] in (1, 2) and json.loads(five.text) == 5


def test_a_request_may_fill_the_context(llm):
    assert [len(each) for each in tokens(llm, [words(511), words(505)], {}, {"min_tokens": 7})] == [1, 7]


REFUSED = [
    (PROMPT, {"bad_words": ["no"]}, "bad_words"),
    ([5, -3], {}, "the prompt has the token id -3"),
    ([5, 1.5], {}, "the prompt has the token id 1.5"),
    (PROMPT, {"logit_bias": {10**6: 1}}, "logit_bias"),
    (PROMPT, {"logit_bias": {1: math.nan}}, "logit_bias"),
    (PROMPT, {"allowed_token_ids": [1.5]}, "allowed_token_ids"),
    (PROMPT, {"allowed_token_ids": [2], "min_tokens": 1}, "only stop tokens"),
    (PROMPT, {"temperature": math.nan}, "temperature"),
    (PROMPT, {"temperature": 1e300}, "temperature"),
    (PROMPT, {"repetition_penalty": math.inf}, "repetition_penalty"),
    (PROMPT, {"seed": 1 << 63}, "seed"),
    (PROMPT, {"seed": (1 << 63) - 1, "n": 2, "temperature": 1}, "seed"),
    (PROMPT, {"top_k": 1 << 64, "temperature": 1}, "top_k"),
    (PROMPT, {"stop_token_ids": [1 << 64]}, "stop_token_ids"),
    (PROMPT, {"n": 129, "temperature": 1}, "n can be at most 128"),
    (words(505), {"min_tokens": 8}, "room for 7"),
    (PROMPT, {"structured_outputs": StructuredOutputsParams(regex="a"), "allowed_token_ids": [9]}, "output format"),
]


@pytest.mark.parametrize(("prompt", "options", "message"), REFUSED, ids=[message for *_, message in REFUSED])
def test_it_is_refused_and_the_engine_goes_on(llm, prompt, options, message):
    with pytest.raises(ValueError, match=message):
        generate(llm, [prompt], **options)
    assert len(tokens(llm, [PROMPT], max_tokens=2)[0]) == 2


def test_pooling_is_refused(llm):
    with pytest.raises(ValueError, match="no pooling"):
        llm.llm_engine.add_request("a", {"prompt_token_ids": PROMPT}, PoolingParams())


def test_a_reset_of_the_cache_under_a_running_request_loses_no_slot(llm, tiny):
    engine, states = llm.llm_engine, runner_of(llm).req_states
    engine.add_request("a", {"prompt_token_ids": PROMPT}, SamplingParams(temperature=0))
    for _ in range(4):
        engine.step()
    assert engine.reset_prefix_cache(reset_running_requests=True)
    while engine.has_unfinished_requests():
        results = engine.step()
    assert results[0].outputs[0].token_ids == greedy(tiny, PROMPT)
    assert len(states.free_indices) + states.num_reqs == 32
