"""Checks a model on several ranks. It needs a process of its own, since a process has one group of ranks."""

from tests.support import oracle, tiny
from tests.support.engine import PICTURES, assert_all_free, assert_like_transformers, cases_for, drafting, start


def check(name, ranks, **options):
    """Chunked and batched, cold and cached, through the host's cache, preempted, and with drafts."""
    folder, cases = tiny.checkpoint(name), cases_for(name)
    sizes = {"max_num_batched_tokens": 137, "num_gpu_blocks_override": 21, "max_model_len": 330, "state_slots": 12}
    llm = start(folder, tensor_parallel_size=ranks, **sizes, **options)
    assert_like_transformers(llm, folder, cases, scored=True)
    assert all(output.num_cached_tokens for output in assert_like_transformers(llm, folder, cases)[3:])
    growing = [(tiny.words(60, seed), ()) for seed in range(4)]
    assert_like_transformers(llm, folder, [*growing, *(PICTURES if name == "vision" else [])], count=40)
    with drafting([tokens + oracle.greedy(folder, tokens, 40, ())[0] for tokens, _ in growing]):
        assert_like_transformers(llm, folder, growing[:2], count=40)
    assert llm.llm_engine.scheduler.accepted
    assert_like_transformers(llm, folder, cases[:1], count=1)
    assert llm.llm_engine.scheduler.preemptions
    assert_all_free(llm)

    if name != "llama" and ranks > 1:
        collectives = llm.llm_engine.model_executor.driver_worker
        collectives = getattr(collectives, "worker", collectives).ranks._made
        assert len(collectives) == 2 * tiny.QWEN["num_hidden_layers"] + 2  # with the embedding's, and the gather
    return llm
