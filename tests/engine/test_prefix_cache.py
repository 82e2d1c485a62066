import itertools
import random
from unittest import mock

import numpy as np
import pytest

from tests.support import tiny
from tests.support.engine import PICTURES, as_prompt, assert_all_free, generate, own_logprobs, pretend_to_replay, start
from vllm_graft.engine import prefix_cache
from vllm_graft.engine.pool import Pool, Tiers

pytestmark = pytest.mark.floor


def turn(length, seed):
    return [tiny.TURN, *tiny.words(length, seed), tiny.TURN_END]


def cached(llm, prompt, **options):
    return generate(llm, [prompt], **options)[0].num_cached_tokens


@pytest.fixture
def llm():
    return start(tiny.checkpoint("moe"))


def test_a_311_token_prompt_sent_twice(llm):
    assert [cached(llm, tiny.words(311, 0)) for _ in range(2)] == [0, 304]


def test_snapshots_stand_where_conversations_branch(llm):
    system, question, opening = turn(100, 0), turn(200, 1), [tiny.TURN, *tiny.words(30, 2)]
    (first,) = generate(llm, [system + question + opening], max_tokens=100)
    answer = list(first.outputs[0].token_ids)
    assert cached(llm, system + turn(50, 3)) == 96  # another conversation
    assert cached(llm, system + question + turn(40, 4)) == 304  # the last turn, with its thinking dropped
    assert cached(llm, system + question + opening + answer + turn(9, 5)) == 432  # or kept


def test_snapshots_at_intervals_and_where_a_prompt_parted(llm, monkeypatch):
    monkeypatch.setattr(prefix_cache, "SNAPSHOT_INTERVAL", 256)
    text = tiny.words(900, 0)
    assert [cached(llm, text[:700] + tiny.words(50, seed)) for seed in (1, 2, 3)] == [0, 512, 688]


def test_a_hit_costs_no_step_and_reports_what_was_not_computed():
    llm, prompt = start(tiny.checkpoint("moe"), max_num_batched_tokens=32), tiny.words(500, 0)
    cached(llm, prompt)
    runner = llm.llm_engine.model_executor.driver_worker.runner
    with mock.patch.object(runner, "run", wraps=runner.run) as run:
        hit = cached(llm, prompt, max_tokens=1)
    assert [len(call.args[0].work[0].tokens) for call in run.call_args_list] == [500 - hit]


@pytest.mark.parametrize("name", ["moe", "llama"])
def test_a_conversation_comes_back_from_the_host(name):
    llm = start(tiny.checkpoint(name), num_gpu_blocks_override=32, max_model_len=512, state_slots=3)
    first = generate(llm, [prompt := tiny.words(400, 0)])[0]
    for seed in range(1, 6):
        cached(llm, tiny.words(400, seed))
    again = generate(llm, [prompt])[0]
    assert (again.num_cached_tokens, again.outputs[0].token_ids) == (384, first.outputs[0].token_ids)


def test_a_prompt_aborted_after_one_chunk_is_cached_only_that_far():
    from vllm import SamplingParams

    llm, prompt = start(tiny.checkpoint("llama"), max_num_batched_tokens=64), tiny.words(500, 0)
    llm.llm_engine.add_request("cut", as_prompt(prompt), SamplingParams())
    llm.llm_engine.step()
    llm.llm_engine.abort_request("cut")
    assert cached(llm, prompt) == 64


def test_a_full_pool_still_hands_out_neighbours():
    pool, rng, runs = Pool(1000), random.Random(0), []
    for number in range(200):
        ids, _ = pool.take(rng.randrange(20, 200))
        for place in ids.tolist():
            pool.name(place, f"{number} {place}".encode())
        pool.release(ids)
        runs.append(1 + np.count_nonzero(np.diff(ids) != 1))
    assert np.median(runs) == 1
    assert np.mean(runs) < 3


@pytest.mark.parametrize("seed", range(3))
def test_evicting_for_neighbours_loses_nothing_that_is_recent(seed):
    """Whatever was used within the last 1,200 places of 1,000 + 600 is still on the device or the host."""
    tiers, rng, chains = Tiers(1000, 600), random.Random(seed), []
    for number in range(300):
        old = chains.pop(rng.randrange(-8, 0)) if number > 8 and rng.random() < 0.4 else []
        keys = old or [f"{number} {n}".encode() for n in range(rng.choice([10, 30, 150]))]
        ids = tiers.acquire(list(itertools.takewhile(tiers.__contains__, keys)), len(keys) + 1)
        tiers.settle(moved=True)
        for place, key in zip(ids.tolist(), keys):
            tiers.device.name(place, key)
        tiers.device.release(ids)
        chains.append(keys)
        recent = itertools.islice(itertools.chain.from_iterable(reversed(chains)), 1200)
        assert all(key in tiers for key in recent)


def test_a_snapshot_in_use_stays_on_the_host():
    tiers = Tiers(2, 3)
    for number in range(20):
        (place,) = ids = tiers.take(1)
        tiers.device.name(int(place), f"{number}".encode())
        tiers.device.release(ids)
        tiers.settle(moved=True)
        if number >= 2:
            tiers.device.release([tiers.private_copy(b"0")])
            tiers.settle(moved=True)
    assert b"0" in tiers.host.index
    assert b"1" not in tiers


@pytest.fixture(scope="module")
def cold():
    return start(tiny.checkpoint("vision"), enable_prefix_caching=False)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("state_slots", "swap_space"), [(1, 0.003), (3, 0.0008), (3, 0.05), (12, 0), (14, 0.003)])
def test_no_history_makes_a_cached_run_differ_from_a_cold_one(cold, seed, state_slots, swap_space, monkeypatch):
    """Branching conversations with images share a tiny cache, while requests are aborted and steps fail."""
    from vllm import SamplingParams

    rng = random.Random(seed)
    monkeypatch.setattr(prefix_cache, "SNAPSHOT_INTERVAL", 64)
    sizes = {"num_gpu_blocks_override": rng.choice([26, 40]), "max_model_len": 400, "max_num_seqs": 4}
    sizes |= {"state_slots": state_slots, "swap_space": swap_space, "runs_ahead": state_slots > 12}
    llm = start(tiny.checkpoint("vision"), max_num_batched_tokens=rng.choice([23, 64, 200]), **sizes)
    engine, runner = llm.llm_engine, llm.llm_engine.model_executor.driver_worker.runner
    if sizes["runs_ahead"]:
        pretend_to_replay(runner)
    failures = fail_at_random(runner, rng, monkeypatch)

    histories, running, done = [(turn(40, 0), ()), (turn(21, 1), ())], {}, []
    options = {"temperature": 0, "ignore_eos": True, "logprobs": 0, "logit_bias": {tiny.IMAGE: -100}}
    while len(done) < 30:
        if len(running) < 5 and rng.random() < (0.1 if sizes["runs_ahead"] else 0.3):
            tokens, pictures = rng.choice([history for history in histories if len(history[0]) < 200])
            if rng.random() < 0.2 and len(pictures) < 2:
                tokens, pictures = tokens + PICTURES[0][0][20:23], (*pictures, (128, 96, rng.randrange(2)))
            tokens = tokens + turn(rng.choice([0, 13, 60]), rng.randrange(2)) * rng.randrange(2)
            running[name := str(rng.random())] = tokens, pictures
            params = SamplingParams(max_tokens=rng.randint(1, 25), **options)
            if sizes["runs_ahead"]:  # which logprobs would prevent
                params.logprobs = None
            engine.add_request(name, as_prompt(tokens, pictures), params)
        if running and rng.random() < 0.04:
            engine.abort_request(name := rng.choice(list(running)))
            del running[name]
        for output in (output for output in engine.step() if output.finished):
            tokens, pictures = running.pop(output.request_id)
            if output.outputs[0].finish_reason != "error":
                done.append((tokens, pictures, output))
                histories += [(tokens, pictures), (tokens + list(output.outputs[0].token_ids), pictures)]
    engine.abort_request(list(running))
    assert_all_free(llm)
    assert failures
    assert sum(output.num_cached_tokens for _, _, output in done) or state_slots == 1  # which leaves none for snapshots

    expected = generate(cold, [as_prompt(tokens, pictures) for tokens, pictures, _ in done], max_tokens=25, **options)
    for (_, _, output), reference in zip(done, expected):
        (found,), (wanted,) = output.outputs, reference.outputs
        assert found.token_ids == wanted.token_ids[: len(found.token_ids)]
        if not sizes["runs_ahead"]:
            logprobs = own_logprobs(wanted.token_ids, wanted.logprobs)[: len(found.token_ids)]
            assert own_logprobs(found.token_ids, found.logprobs) == pytest.approx(logprobs, abs=1e-3)


def fail_at_random(runner, rng, monkeypatch):
    """Some steps fail before their moves, some after the model has run, and some leave NaN in all that they wrote."""
    run, failures = runner.run, []

    def unreliable(plan):
        if rng.random() > 0.06:
            return run(plan)
        failures.append(kind := rng.choice(["before", "after", "nan"]))
        if kind == "after":
            run(plan)
        if kind != "nan":
            raise MemoryError
        with mock.patch.object(runner.model.words, "embedding", runner.model.words.embedding * float("nan")):
            return run(plan)

    monkeypatch.setattr(runner, "run", unreliable)
    monkeypatch.setattr(runner.graphs, "recorded", {})  # a graph would not see the NaN
    return failures
