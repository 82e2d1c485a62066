"""What a step costs the BI-V100: its launches, its host reads, and ops that the card can run."""

from unittest import mock

import pytest
import torch

from tests.support import tiny
from tests.support.engine import PICTURES, TEXTS, as_prompt, generate, guessing, start
from tests.support.ops import Ops
from vllm_graft.engine.drafter import Drafter
from vllm_graft.engine.runner import Runner
from vllm_graft.models.qwen_layers import Layer

pytestmark = [pytest.mark.floor, pytest.mark.skipif(torch.cuda.is_available(), reason="counts the torch forms")]
# Ops of torch 2.1 that need no library beyond its matmul: no convolution, SDPA or solver, which fail on the BI-V100.
ALLOWED = """
    abs add addcdiv addcmul addmm amax and arange argmax baddbmm bitwise_and bitwise_not bmm cat clamp clone
    constant_pad_nd contiguous copy cos cumsum detach div eq exp exponential fill flatten full gather ge gelu gt hypot
    index index_copy index_fill index_put index_select isfinite layer_norm linalg_vector_norm linear log log_softmax lt
    masked_fill matmul mm mul nan_to_num ne neg new_full new_zeros pad reshape rshift rsub scatter sigmoid silu sin
    softmax softplus stack sub sum to to_copy topk tril where xor zero zeros
"""


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    def widened(config):
        config["text_config"] |= {"num_experts": 64, "num_key_value_heads": 1, "shared_expert_intermediate_size": 16}
        return config

    # Under `Ops`, torch 2.1 cannot view weights that were made outside inference mode.
    with mock.patch("vllm_graft.kernels.packed.pack", lambda weight: weight), torch.inference_mode():
        return start(tiny.altered("vision", tmp_path_factory.mktemp("model"), config=widened), load_format="dummy")


def launches_of_each_layer(llm, drafts):
    """In a request's last decode step with that many drafts."""
    counts, call = {}, Layer.__call__

    def counted(layer, *others):
        with Ops() as ops:
            result = call(layer, *others)
        if len(result) == 1 + drafts:
            counts[layer] = len(ops.launches)
            assert not ops.host_reads
        return result

    with (
        mock.patch.object(Layer, "__call__", counted),
        mock.patch.object(Drafter, "propose", lambda _, most: [0] * min(most, drafts)),
    ):
        generate(llm, [tiny.words(40, drafts)], max_tokens=2 + drafts)
    return list(counts.values())


def test_the_launches_of_a_layer(llm):
    """The second attends and the third is recurrent. The first and the last also do work for the whole step."""
    assert launches_of_each_layer(llm, 0)[1:3] == [34, 35]
    assert launches_of_each_layer(llm, 2)[1:3] == [36, 48]


def test_a_decode_step_reads_from_the_device_once(llm):
    reads, tolist = [], torch.Tensor.tolist
    noted = mock.patch.object(torch.Tensor, "tolist", lambda tensor: reads.append(tensor) or tolist(tensor))
    runs = mock.patch.object(Runner, "run", autospec=True, side_effect=Runner.run)
    with guessing(2), noted, runs as run, Ops() as ops:
        generate(llm, [tiny.words(3, 0)], max_tokens=9, temperature=0.7, top_k=20, top_p=0.9)
    assert len(reads) == run.call_count > 3
    assert not ops.host_reads


def test_every_op_is_one_that_the_card_can_run(llm):
    prompts = [*(as_prompt(*case) for case in TEXTS + PICTURES), tiny.words(900, 3)]
    with guessing(2), Ops() as ops:
        generate(llm, prompts, temperature=0.7, top_k=20, top_p=0.9, min_p=0.1, presence_penalty=1, logprobs=1)
    assert {name.strip("_") for name in ops.launches} - set(ALLOWED.split()) == set()
    assert (torch.float64 in ops.dtypes, ops.host_reads) == (False, set())
