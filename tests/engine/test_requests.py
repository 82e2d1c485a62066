import math
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support import tiny
from tests.support.engine import PICTURES, TEXTS, as_prompt, assert_all_free, assert_like_transformers, generate, start

pytestmark = pytest.mark.floor
PROMPT = tiny.words(70, 0)


@pytest.fixture(scope="module", params=[False, True], ids=["in turn", "running ahead"])
def llm(request):
    return start(tiny.checkpoint("vision"), runs_ahead=request.param)


def tokens_of(llm, **options):
    return [list(choice.token_ids) for choice in generate(llm, [PROMPT], **options)[0].outputs]


def test_n_works_with_one_sequence_at_a_time_and_seeds_repeat(llm):
    serial = start(tiny.checkpoint("vision"), max_num_seqs=1, max_num_batched_tokens=33)
    choices = tokens_of(serial, n=3, temperature=1, seed=7)
    assert len({tuple(choice) for choice in choices}) == 3
    assert tokens_of(llm, n=3, temperature=1, seed=7) == choices != tokens_of(llm, n=3, temperature=1, seed=8)


def test_the_choices_of_a_request_compute_its_prompt_once(llm):
    runner = llm.llm_engine.model_executor.driver_worker.runner
    with mock.patch.object(runner, "run", wraps=runner.run) as run:
        generate(llm, [tiny.words(500, 9)], n=4, temperature=1, max_tokens=1)
    assert sum(len(work.tokens) for call in run.call_args_list for work in call.args[0].work) == 500 + 3 * 4


def test_best_of_returns_the_likeliest(llm):
    everything = generate(llm, [PROMPT], n=4, temperature=1, seed=1, logprobs=0)[0].outputs
    best = max(everything, key=lambda choice: choice.cumulative_logprob)
    assert tokens_of(llm, n=1, best_of=4, temperature=1, seed=1) == [list(best.token_ids)]


def test_penalties_and_bias_are_their_definitions(llm):
    def by_definition(prompt, output, logits):
        seen = list({*prompt, *output})
        logits[seen] = torch.where(logits[seen] > 0, logits[seen] / 1.1, logits[seen] * 1.1)
        for token in set(output):
            logits[token] -= -0.3 * output.count(token) + 0.5
        logits[5] += 2
        return logits

    rules = {"repetition_penalty": 1.1, "frequency_penalty": -0.3, "presence_penalty": 0.5, "logit_bias": {5: 2}}
    found = tokens_of(llm, max_tokens=60, **rules)
    assert found == tokens_of(llm, max_tokens=60, logits_processors=[by_definition]) != tokens_of(llm, max_tokens=60)
    assert len(set(found[0])) < 60


def test_allowed_tokens_may_lie_beyond_the_tokenizer(llm):
    assert set(tokens_of(llm, allowed_token_ids=[3, 300], temperature=9, max_tokens=40, seed=0)[0]) == {3, 300}


@pytest.mark.parametrize("temperature", [0, 0.01])
def test_a_penalty_that_overflows_still_leaves_only_the_allowed_tokens(llm, temperature):
    options = {"allowed_token_ids": [5], "repetition_penalty": 1e-300, "temperature": temperature, "top_p": 0.5}
    assert tokens_of(llm, **options) == [[5] * 8]


def test_top_logprobs_are_ranked(llm):
    (choice,) = generate(llm, [PROMPT], logprobs=5, temperature=3, seed=0)[0].outputs
    for token, entries in zip(choice.token_ids, choice.logprobs):
        ranked = sorted(entries.values(), key=lambda entry: -entry.logprob)
        assert [entry.rank for entry in ranked[:5]] == [1, 2, 3, 4, 5]
        assert (len(entries) == 6) == (entries[token].rank > 5)


def test_end_tokens_and_min_tokens(llm):
    for end, reason in ((tiny.TURN_END, None), (tiny.END_OF_TEXT, tiny.END_OF_TEXT)):
        (choice,) = generate(llm, [PROMPT], logit_bias={end: 100}, ignore_eos=False, min_tokens=3)[0].outputs
        assert (len(choice.token_ids), choice.finish_reason, choice.stop_reason) == (4, "stop", reason)


def test_output_ends_with_the_context(llm):
    (choice,) = generate(llm, [tiny.words(1020, 0)], max_tokens=None)[0].outputs
    assert (len(choice.token_ids), choice.finish_reason) == (4, "length")


@given(st.lists(st.text("ab", max_size=4)), st.lists(st.text("ab", min_size=1, max_size=4), max_size=3), st.booleans())
def test_stop_strings_however_the_text_is_cut(pieces, stops, include):
    from vllm_graft.engine.text import StoppedText

    whole, text, found = "".join(pieces), StoppedText(stops, include), ""
    end, start = min([(whole.find(s) + len(s), whole.find(s)) for s in stops if s in whole], default=(None, None))
    for piece in pieces:
        certain, stop = text.push(piece)
        found += certain
        if stop:
            break
    assert found + text.flush() == whole[: end if include else start]


def test_text_is_decoded_across_token_edges(llm):
    wanted = llm.get_tokenizer().encode("Größe 日本 🇯🇵 end STOP no")

    def forced(output, logits):
        return logits.index_fill(0, torch.tensor(wanted[len(output)], device=logits.device), 1e4)

    (choice,) = generate(llm, [PROMPT], logits_processors=[forced], max_tokens=len(wanted), stop="STOP")[0].outputs
    assert (choice.text, choice.stop_reason) == ("Größe 日本 🇯🇵 end ", "STOP")


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([], {}, "empty"),
        ([1, 301], {}, "token id 301"),
        ([-3], {}, "token id -3"),
        ([1] * 1025, {}, "maximum context length is 1024"),
        (PROMPT, {"logit_bias": {301: 1}}, "logit_bias has the token id 301"),
        (PROMPT, {"allowed_token_ids": []}, "is empty"),
        (PROMPT, {"temperature": math.nan}, "finite"),
        (PROMPT, {"logprobs": 21}, "at most 20"),
        (PROMPT, {"n": 129, "temperature": 1}, "at most 128"),
        (as_prompt([*PICTURES[0][0], tiny.IMAGE], PICTURES[0][1]), {}, "2 image placeholders for 1 images"),
        (as_prompt([tiny.IMAGE], [(2000, 2000, 0)]), {}, "with its images"),
    ],
)
def test_a_bad_request_is_refused_on_admission(llm, prompt, options, message):
    with pytest.raises(ValueError, match=message):
        generate(llm, [prompt], **options)
    assert not llm.llm_engine.has_unfinished_requests()


@pytest.mark.parametrize("size", [(1, 1), (4096, 4096), (9000, 1), (1, 9000)])
def test_any_image_fits_the_token_budget(size):
    llm = start(tiny.checkpoint("vision"), mm_processor_kwargs={"max_pixels": 100 * 32 * 32})
    (output,) = generate(llm, [as_prompt([tiny.IMAGE], [(*size, 0)])])
    assert 4 <= len(output.prompt_token_ids) <= 100


def test_running_out_of_memory_retries_in_smaller_chunks():
    llm = start(folder := tiny.checkpoint("moe"))
    model = llm.llm_engine.model_executor.driver_worker.runner.model
    forward = model.forward

    def tight(batch):
        hidden = forward(batch)
        if len(hidden) > 100:
            raise torch.cuda.OutOfMemoryError
        return hidden

    with mock.patch.object(model, "forward", tight):
        assert_like_transformers(llm, folder, TEXTS, scored=True)
    assert_all_free(llm)


def test_a_request_that_always_fails_fails_alone(llm):
    from vllm import SamplingParams

    def broken(output, logits):
        return logits if len(output) < 3 else 1 / 0

    rules = [
        SamplingParams(temperature=0, max_tokens=8, ignore_eos=True, logits_processors=p) for p in ([broken], None)
    ]
    failed, other = llm.generate([as_prompt(tiny.words(300, 5)), as_prompt(PROMPT)], rules, use_tqdm=False)
    assert (failed.outputs[0].finish_reason, failed.outputs[0].stop_reason) == ("error", "ZeroDivisionError")
    assert [list(other.outputs[0].token_ids)] == tokens_of(llm)
    assert_all_free(llm)


def test_an_aborted_request_says_no_more_and_its_name_is_free_at_once(llm):
    from vllm import SamplingParams

    engine, params = llm.llm_engine, SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
    for name in "ab":
        engine.add_request(name, as_prompt(PROMPT if name == "b" else [1, 2, 3]), params)
    engine.step(), engine.step()
    engine.abort_request("a")
    engine.add_request("a", as_prompt(PROMPT), params)
    outputs = [output for _ in range(20) for output in engine.step()]
    assert all(output.prompt_token_ids == PROMPT for output in outputs)
    assert [list(output.outputs[0].token_ids) for output in outputs if output.finished] == tokens_of(llm) * 2

    engine.add_request("c", as_prompt(PROMPT), params)
    engine.step()
    engine.abort_request("c")
    while engine.has_unfinished_requests():
        assert engine.step() == []
    assert_all_free(llm)
