"""Decode slows sharply with the context, and the vendor's kernel is said to hang past 32,768 tokens.

The vendor's tree leaves paged attention V2 unimplemented. Without this patch, sequences decode one by one through the
prefill form. Goes when Triton runs everywhere.
"""

from vllm_graft.patching import Append

EDITS = [
    Append(
        "attention/ops/paged_attn.py",
        "PagedAttention",
        "from vllm_graft.kernels.attention.partitioned import Partitioned as decode_form",
    ),
]
