"""The request state, and the slips that a port of runner v2 to this device is prone to."""

import sys
from unittest import mock

import pytest
import torch
from vllm import SamplingParams
from vllm.v1.worker.gpu import async_utils, block_table, cudagraph_utils, model_runner, states

from tests.ascend.image.engine import greedy, runner_of, start, tokens, words
from vllm_graft.ascend.state import AscendRequestState


def new_state(drafts=0):
    return AscendRequestState(3, 40, 16, drafts, 100, torch.device("npu"), pin_memory=True)


def add(state, name, ids, prompt_len=None, cached=0, **options):
    state.add_request(name, prompt_len or len(ids), ids, cached, SamplingParams(**options), None)
    return state.req_id_to_index[name]


def test_the_uva_buffer_is_never_built():
    with mock.patch.object(states.UvaBuffer, "__init__", side_effect=AssertionError):
        state = new_state()
    assert isinstance(state, states.RequestState)
    assert state.prefill_token_ids.cpu.data_ptr() != state.prefill_token_ids.gpu.data_ptr()


def test_a_prompt_reaches_the_device_and_no_other_row_is_sent():
    table = (state := new_state()).prefill_token_ids
    table.cpu.fill_(99)
    slot = add(state, "a", [4, 5, 6])
    assert table.gpu[slot, :3].tolist() == [4, 5, 6]
    assert table.gpu.count_nonzero() == 3


def test_the_penalty_statistics_are_of_the_new_row():
    slot = add(state := new_state(), "a", [1, 2, 3, 4], repetition_penalty=2)
    state.remove_request("a")
    assert add(state, "b", [33, 34, 70, 70], prompt_len=2, repetition_penalty=2) == slot
    assert state.prompt_bin_mask[slot].tolist() == [0, 0b110, 0, 0]
    assert state.output_bin_counts[slot, 70] == state.output_bin_counts[slot].sum() == 2


def test_the_host_count_starts_anew_in_a_used_slot():
    slot = add(state := new_state(), "a", [1] * 30, cached=16)
    state.advance([slot], [9])
    assert state.num_computed_tokens_cpu[slot] == 25
    state.remove_request("a")
    assert (add(state, "b", [1, 2]), state.num_computed_tokens_cpu[slot], list(state.rules)) == (slot, 0, ["b"])


def test_drafts_are_refused_as_the_host_could_not_count_the_rejected():
    with pytest.raises(ValueError, match="speculative decoding"):
        new_state(drafts=1)


def test_the_runner_imports_only_what_this_vllm_has_and_leaves_every_global_as_it_was(tiny):
    """Streams and events are needed at each step, so they cannot be lent for the constructor alone."""
    modules = [torch.cuda, async_utils, block_table, cudagraph_utils, model_runner, states]
    before = [{name: value for name, value in vars(module).items() if callable(value)} for module in modules]
    llm = start(tiny, async_scheduling=True)
    assert tokens(llm, [words(70)]) == [greedy(tiny, words(70))]
    assert [{name: vars(module)[name] for name in names} for module, names in zip(modules, before)] == before
    assert isinstance(runner_of(llm), model_runner.GPUModelRunner)
    assert isinstance(runner_of(llm).input_prep_event, torch.npu.Event)
    assert sys.modules["triton"] is None and model_runner.__file__.endswith("0.12.0/vllm/v1/worker/gpu/model_runner.py")
