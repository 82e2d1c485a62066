"""Each torch form against the Triton kernel that it replaces, run in Triton's interpreter."""

import copy
import itertools
import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from vllm.triton_utils import HAS_TRITON
from vllm.v1.worker.gpu import block_table, input_batch, structured_outputs
from vllm.v1.worker.gpu.sample import gumbel, logprob, penalties

from vllm_graft.ascend import logits as forms
from vllm_graft.ascend import sampler, steps
from vllm_graft.ascend.block_tables import AscendBlockTables
from vllm_graft.kernels.sampling import Draw, sample

assert HAS_TRITON
CPU, VOCAB, SLOTS, CONTEXT = torch.device("cpu"), 8300, 6, 1400  # both beyond one block of the kernels
WORDS = math.ceil(VOCAB / 32)
# For each request: its slot, its prefill length, its computed tokens and its scheduled ones.
BATCHES = {
    "one token": [(0, 1, 0, 1)],
    "decodes": [(4, 5, 5, 1), (1, 9, 1399, 1), (2, 127, 128, 1)],
    "mixed": [(5, 3, 7, 1), (0, 129, 128, 1), (3, 300, 120, 17), (1, 40, 0, 40), (2, 1300, 200, 1100)],
    "a full buffer": [(3, 1400, 100, 1200)],
}
batches = pytest.mark.parametrize("name", BATCHES)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def ints(*shape, dtype=torch.int32):
    return torch.randint(VOCAB, shape, dtype=dtype)


def step(name):
    slots, prefill, computed, scheduled = torch.tensor(BATCHES[name], dtype=torch.int32).T.contiguous()
    return SimpleNamespace(
        slots=slots,
        prefill=ints(SLOTS).index_put_((slots,), prefill),
        computed=ints(SLOTS).index_put_((slots,), computed),
        starts=torch.tensor([0, *scheduled.cumsum(0)], dtype=torch.int32),
        lengths=computed + scheduled,
    )


def assert_same(ours, theirs, *arguments, unused=()):
    """The same result, and the same left in every argument."""
    mine, yours = copy.deepcopy(arguments), copy.deepcopy(arguments)
    results = ours(*mine), theirs(*yours)
    for number, pair in enumerate([*zip(mine, yours), results]):
        if number not in unused and isinstance(pair[1], torch.Tensor):
            torch.testing.assert_close(*pair)


@batches
def test_prefill_inputs(name):
    s = step(name)
    arguments = ints(1200), ints(SLOTS), s.slots, s.starts, ints(SLOTS, CONTEXT), s.prefill, s.computed
    assert_same(steps.prepare_prefill_inputs, input_batch.prepare_prefill_inputs, *arguments, unused=[1])


@batches
def test_positions_and_lengths(name):
    s = step(name)
    arguments = s.slots, s.starts, s.computed, ints(1200).long(), ints(SLOTS)
    assert_same(steps.prepare_pos_seq_lens, input_batch.prepare_pos_seq_lens, *arguments)


@batches
def test_sampled_tokens_as_input(name):
    count = len((s := step(name)).slots)
    no_drafts = ints(SLOTS, 0).long(), torch.arange(count + 1).int(), count
    arguments = ints(1200), s.slots, ints(SLOTS, 1).long(), s.starts, s.lengths, s.prefill, *no_drafts
    assert_same(steps.combine_sampled_and_draft_tokens, input_batch.combine_sampled_and_draft_tokens, *arguments)


@batches
def test_post_update(name):
    count = len((s := step(name)).slots)
    sampled = ints(count, 1).long(), (s.lengths >= s.prefill[s.slots]).int(), torch.zeros(count).int()
    arguments = s.slots, s.computed, ints(SLOTS, 1).long(), ints(SLOTS, VOCAB), *sampled, s.starts
    assert_same(steps.post_update, input_batch.post_update, *arguments)


@batches
def test_block_tables_and_slots(name):
    s, sizes = step(name), [128, 16]
    limits = {"max_num_reqs": SLOTS, "max_num_batched_tokens": 1200, "max_model_len": CONTEXT}
    both = [
        kind(block_sizes=sizes, **limits, device=CPU, pin_memory=False)
        for kind in (AscendBlockTables, block_table.BlockTables)
    ]
    needed = [(-(-s.lengths // size)).tolist() for size in sizes]
    halves = [[count // 2 for count in group] for group in needed]
    rest = [[count - count // 2 for count in group] for group in needed]
    for counts, overwrite in [(needed, True), (halves, True), (rest, False)]:  # a slot's earlier owner comes first
        starts = tuple([0, *itertools.accumulate(group)] for group in counts)
        blocks = tuple(ints(group[-1]).tolist() for group in starts)
        for tables in both:
            tables.append_block_ids(s.slots.tolist(), starts, blocks, [overwrite] * len(s.slots))
    for ours, theirs, counts in zip(*(tables.gather_block_tables(s.slots) for tables in both), needed, strict=True):
        for row, count in enumerate(counts):
            assert torch.equal(ours[row, :count], theirs[row, :count])
    positions = torch.cat([torch.arange(start, start + count) for *_, start, count in BATCHES[name]])
    ours, theirs = (tables.compute_slot_mappings(s.starts, positions) for tables in both)
    torch.testing.assert_close(ours, theirs.int())


@pytest.mark.parametrize(("prefill_len", "prompt_len"), [(1, 1), (40, 33), (1300, 1024), (1300, 1300)])
def test_bincount(prefill_len, prompt_len):
    tokens = ints(CONTEXT)
    tokens[:40] = torch.tensor([31, 0, VOCAB - 1, 63, 31] * 8)
    assert_same(forms.bincount, penalties.bincount, tokens, prefill_len, prompt_len, ints(WORDS), ints(VOCAB))


def test_penalties():
    metadata = SimpleNamespace(
        repetition_penalty=torch.tensor([1.0, 1.7, 1.0, 0.5]),
        frequency_penalty=torch.tensor([0.0, 0.0, 0.4, -1.0]),
        presence_penalty=torch.tensor([0.0, 0.0, 2.0, 0.3]),
        temperature=torch.ones(4),
        idx_mapping=torch.tensor([3, 0, 5, 1]).int(),
        prompt_bin_mask=torch.randint(-(1 << 31), 1 << 31, (SLOTS, WORDS)).int(),
        output_bin_counts=ints(SLOTS, VOCAB) % 3,
    )
    assert_same(forms.apply_penalties, penalties.apply_penalties_and_temperature, torch.randn(4, VOCAB), metadata)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_grammar_bitmask(dtype):
    bitmask = np.random.default_rng(0).integers(-(1 << 31), 1 << 31, (2, WORDS), dtype=np.int32)
    ours = torch.randn(3, VOCAB).to(dtype)
    theirs = ours.clone()
    for form, logits in [(forms.apply_grammar_bitmask, ours), (structured_outputs.apply_grammar_bitmask, theirs)]:
        form(logits, list("abc"), list("ca"), bitmask, input_batch.InputBuffers(SLOTS, 8, 8, VOCAB, dtype, CPU, False))
    assert torch.equal(ours, theirs) and ours.isinf().any(1).tolist() == [True, False, True]


@pytest.mark.parametrize("count", [0, 5])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_logprobs_and_ranks(count, dtype):
    logits, tokens = (torch.randn(3, VOCAB) * 5).to(dtype), ints(3).long()
    ids, values, from_zero = logprob.compute_topk_logprobs(logits, count, tokens)
    torch.testing.assert_close(forms.count_likelier(logits, tokens), from_zero)
    torch.testing.assert_close(tuple(sampler.score(logits, tokens, count)), (ids, values, from_zero + 1))


def test_the_best_token():
    logits, zeros = torch.randn(3, VOCAB), torch.zeros(3)
    theirs = gumbel.gumbel_sample(logits, zeros, zeros.long(), zeros.long(), apply_temperature=False)
    assert torch.equal(sample(logits, [Draw()] * 3), theirs)


def test_temperature_and_draws_in_distribution():
    count, row = 300, torch.tensor([1.0, 0.0, -torch.inf, 0.7, -0.5])
    ones, logits, unused = torch.ones(count), row.repeat(count, 1), torch.zeros(count, 2).int()
    metadata = SimpleNamespace(
        repetition_penalty=ones,
        frequency_penalty=ones * 0,
        presence_penalty=ones * 0,
        temperature=ones / 2,
        **dict.fromkeys(["idx_mapping", "prompt_bin_mask", "output_bin_counts"], unused[:1]),
    )
    penalties.apply_penalties_and_temperature(scaled := logits[:1].clone(), metadata)
    theirs = gumbel.gumbel_sample(scaled.repeat(count, 1), ones, torch.arange(count), ones.long(), False)
    ours = sample(row.repeat(50 * count, 1), [Draw(0.5)] * 50 * count)
    found, wanted = (tokens.bincount(minlength=5) / len(tokens) for tokens in (theirs, ours))
    assert ((found - wanted).abs() <= 4 * (wanted * (1 - wanted) / count).sqrt()).all()
