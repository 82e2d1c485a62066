"""A request for log-probabilities prints a warning from torch, on models that use vLLM's own sampler.

It indexes with a list of two tensors, which torch will come to read as one index. Goes when vLLM uses a tuple.
"""

from vllm_graft.patching import Replace

EDITS = [
    Replace(
        "model_executor/layers/sampler.py",
        "get_logprobs",
        "selected_logprobs = logprobs[",
        "selected_logprobs = logprobs[query_indices_gpu, next_token_ids_gpu]",
    ),
]
