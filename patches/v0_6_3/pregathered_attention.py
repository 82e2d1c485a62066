"""Without Triton, nothing computes a prompt's attention over cached tokens: chunks and prefix caching fail.

vLLM has only a Triton kernel for it. Without this patch the slow reference serves. Goes when Triton runs everywhere.
"""

from vllm_graft.patching import Append

EDITS = [
    Append(
        "attention/ops/paged_attn.py",
        "PagedAttention",
        "from vllm_graft.kernels.attention.pregathered import Pregathered as prefill_form",
    ),
]
