"""A stand-in for CUDA graphs. A replay runs the batch as it was captured, so only its uploads' memory has changed."""

from unittest import mock

import torch

from tests.support import oracle, tiny
from tests.support.engine import assert_all_free, assert_like_transformers, drafting, generate, guessing, start


@torch.inference_mode()
def capture(runner, *limits):
    """Returns the shapes that have been replayed."""
    model, replayed = runner.model, set()
    with (
        mock.patch.multiple(torch.cuda, CUDAGraph=mock.Mock, graph=mock.MagicMock(), graph_pool_handle=mock.Mock()),
        mock.patch.object(model, "forward", lambda batch: torch.zeros(len(batch.tokens), len(model.norm))),
    ):
        runner.graphs.capture(*limits)
    for shape, (graph, batch, logits) in runner.graphs.recorded.items():

        def replay(shape=shape, batch=batch, logits=logits):
            replayed.add(shape)
            logits.copy_(model.logits(model.forward(batch), batch.logit_rows))

        graph.replay = replay
    return replayed


def check():
    sizes = {"max_num_seqs": 3, "num_speculative_tokens": 2, "max_model_len": 128, "max_num_batched_tokens": 64}
    llm, prompts = start(folder := tiny.checkpoint("vision"), **sizes), [tiny.words(n, n) for n in (13, 2, 5)]
    llm.llm_engine.stepper.runs_ahead = True
    replayed = capture(llm.llm_engine.model_executor.driver_worker.runner, 3, 2, 128, 64)
    answers = [prompt + oracle.greedy(folder, prompt, 9, ())[0] for prompt in prompts]
    with drafting(answers):
        assert_like_transformers(llm, folder, [(prompt, ()) for prompt in prompts], count=9)
        assert_like_transformers(llm, folder, [(prompts[2], ())], count=9)
        assert assert_like_transformers(llm, folder, [(answers[0], ())], count=2)[0].num_cached_tokens == 16
    for count, some in [(2, slice(1)), (0, slice(1, 3))]:  # with no logprobs, these start before the last is read
        with guessing(count):
            outputs = generate(llm, prompts[some], max_tokens=9)
        assert [out.prompt_token_ids + list(out.outputs[0].token_ids) for out in outputs] == answers[some]
    for length in (41, 55):  # in one graph, with different numbers of tiles, chunks and snapshots
        turns = [*tiny.words(length - 20, length), tiny.TURN, 3, tiny.TURN, *tiny.words(17, 0)]
        with guessing(1):
            assert_like_transformers(llm, folder, [(turns, ())], count=3)
            (again,) = assert_like_transformers(llm, folder, [([*turns[:-16], 9, 9], ())], count=1)
        assert again.num_cached_tokens == (length - 18) // 16 * 16
    assert {shape.prompt_rows for shape in replayed} >= {16, 64}
    assert {shape.sequences for shape in replayed} >= {1, 4} and any(shape.guesses for shape in replayed), replayed
    assert_all_free(llm)
