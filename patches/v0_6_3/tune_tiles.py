"""Triton attention runs out of shared memory at head size 256, or runs slowly.

vLLM picks BLOCK and NUM_WARPS from the CUDA capability, which the vendor's tree misreports. Its kernel and ours take
them from the device's table instead. Goes when Triton can tune without compiling during a request.
"""

from vllm_graft.patching import Append, Replace

EDITS = [
    Append(
        "attention/ops/paged_attn.py", "PagedAttention", "from vllm_graft.devices.tiles import tuned_tiles as tiles"
    ),
    Replace(
        "attention/ops/prefix_prefill.py",
        "context_attention_fwd",
        "BLOCK = 128",
        "from vllm_graft.engine import compat",
    ),
    Replace(
        "attention/ops/prefix_prefill.py",
        "context_attention_fwd",
        "NUM_WARPS =",
        "BLOCK, NUM_WARPS = compat.prefix_prefill_tile(q)",
    ),
    Replace("attention/ops/prefix_prefill.py", "context_attention_fwd", "if q.dtype is torch.float32:", ""),
]
