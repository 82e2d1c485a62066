"""What a step costs the BI-V100: its launches, its host reads, and ops that the card can run."""

from unittest import mock

import pytest
import torch

from tests.support import tiny
from tests.support.engine import PICTURES, as_prompt, generate, start
from tests.support.ops import Ops
from vllm_graft.engine.drafter import Drafter
from vllm_graft.models.interface import GUESS
from vllm_graft.models.qwen_layers import Layer

pytestmark = [pytest.mark.floor, pytest.mark.skipif(torch.cuda.is_available(), reason="counts the torch forms")]
ALLOWED = """
    _softmax _log_softmax _to_copy add addcdiv addcmul addmm amax arange argmax baddbmm bitwise_and bitwise_not bmm cat
    clamp clone constant_pad_nd copy cos cumsum div eq exp exponential fill full gather ge gelu gt hypot index index_copy
    index_fill index_put index_select isfinite linalg_vector_norm linear layer_norm log log_softmax lt masked_fill matmul
    mm mul ne neg new_full pad repeat rsub abs sigmoid silu sin softmax softplus stack sub sum topk tril where zero zeros
"""


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    def widened(config):
        config["text_config"] |= {"num_experts": 64, "num_key_value_heads": 1, "shared_expert_intermediate_size": 16}
        return config

    return start(tiny.altered("vision", tmp_path_factory.mktemp("model"), config=widened), load_format="dummy")


def launches_of_each_layer(llm, drafts):
    """In a request's last decode step with that many drafts."""
    counts, call = {}, Layer.__call__

    def counted(layer, x, *others):
        with Ops() as ops:
            result = call(layer, x, *others)
        if len(x) == 1 + drafts:
            counts[layer] = len(ops.launches)
            assert not ops.host_reads
        return result

    with mock.patch.object(Layer, "__call__", counted), mock.patch.object(Drafter, "propose", lambda *_: [0] * drafts):
        generate(llm, [tiny.words(40, drafts)], max_tokens=2)
    return list(counts.values())


def test_the_launches_of_a_layer(llm):
    """The second attends and the third is recurrent. The first and the last also do work for the whole step."""
    assert launches_of_each_layer(llm, 0)[1:3] == [35, 36]
    assert launches_of_each_layer(llm, 2)[1:3] == [36, 49]


def test_a_decode_step_reads_from_the_device_once(llm):
    with mock.patch.object(Drafter, "propose", lambda _, most: [GUESS] * min(most, 2)):
        with (
            mock.patch.object(torch.Tensor, "tolist", autospec=True, side_effect=torch.Tensor.tolist) as read,
            Ops() as ops,
        ):
            generate(llm, [tiny.words(3, 0)], max_tokens=9, temperature=0.7, top_k=20, top_p=0.9)
    assert (read.call_count, ops.host_reads) == (9, set())


def test_every_op_is_one_that_the_card_can_run(llm):
    prompts = [as_prompt(*PICTURES[0]), tiny.words(700, 0), [5]]
    with mock.patch.object(Drafter, "propose", lambda _, most: [GUESS] * min(most, 2)), Ops() as ops:
        generate(llm, prompts, temperature=0.7, top_k=20, top_p=0.9, min_p=0.1, presence_penalty=1, logprobs=1)
    assert {name.rstrip("_") for name in ops.launches} - set(ALLOWED.split()) == set()
    assert torch.float64 not in ops.dtypes
