"""Real weights, through the real plugin, against Transformers."""

import functools
import os
from unittest import mock

import pytest
import torch

from tests.ascend.image.engine import generate, greedy, runner_of, start, tokens

MODEL, COUNT = os.environ["SMOLLM2"], 10
TEXTS = [
    "The lighthouse keeper climbed the stairs, trimmed the wick and wrote down the weather. ",
    "To make bread, mix flour, water, salt and yeast, and let the dough rise overnight. ",
    "A prime number has exactly two divisors, and there is no largest one. ",
]
expected = functools.cache(lambda prompt, **options: greedy(MODEL, list(prompt), COUNT, **options))


@pytest.fixture(scope="module", params=[False, True], ids=["in step", "async"])
def llm(request, inspected_here):
    return start(MODEL, async_scheduling=request.param)


@pytest.fixture
def added(llm):
    """The slot, prompt length, length and cached tokens of each request that the runner takes. Checks every step."""
    runner, notes = runner_of(llm), []
    states, add, postprocess = runner.req_states, runner.req_states.add_request, runner.postprocess

    def noted(**request):
        add(**request)
        lengths = request["prompt_len"], len(request["prefill_token_ids"]), request["num_computed_tokens"]
        notes.append((states.req_id_to_index[request["req_id"]], *lengths))

    def checked(batch, *results):
        postprocess(batch, *results)
        assert batch.seq_lens_np.tolist() == batch.seq_lens.tolist()
        assert torch.equal(states.num_computed_tokens_cpu, states.num_computed_tokens)

    llm.reset_prefix_cache()
    with mock.patch.object(states, "add_request", noted), mock.patch.object(runner, "postprocess", checked):
        yield notes


def prompt(llm, text, length):
    return tuple(llm.get_tokenizer().encode(text * 20)[:length])


def test_chunked_and_then_cached(llm, added):
    long, short = prompt(llm, TEXTS[0], 140), prompt(llm, TEXTS[1], 5)
    assert tokens(llm, [list(short), list(long)], max_tokens=COUNT) == [expected(short), expected(long)]
    (again,) = generate(llm, [list(long)], max_tokens=COUNT)
    assert (again.outputs[0].token_ids, again.num_cached_tokens) == (expected(long), 128)
    assert added[-1][0] in [slot for slot, *_ in added[:-1]]


def test_preempted_and_with_a_repetition_penalty(llm, added):
    """Each outgrows its one block, and there are only four."""
    prompts = [prompt(llm, text, 124) for text in TEXTS]
    penalties = [{}, {"repetition_penalty": 1.8}, {"repetition_penalty": 1.8}]
    wanted = [expected(each, **options) for each, options in zip(prompts, penalties)]
    assert tokens(llm, list(map(list, prompts)), *penalties, max_tokens=COUNT) == wanted
    assert any(length > prompt_length for _, prompt_length, length, _ in added)
    assert wanted[2] != expected(prompts[2])
