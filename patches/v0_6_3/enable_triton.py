"""Triton is never used in the vendor's tree, and trusted blindly upstream, though a bad one can hang the card.

`HAS_TRITON` is a constant in one and a test for the package in the other. It becomes the verdict of a trial in a child
process. Goes when every device's Triton is known to work.
"""

from vllm_graft.patching import Replace

EDITS = [
    Replace(
        "triton_utils/importing.py",
        "",
        "HAS_TRITON =",
        """
        from vllm_graft.devices import triton_probe
        HAS_TRITON = triton_probe.verdict().usable
        """,
    ),
    Replace("triton_utils/importing.py", "", "if not HAS_TRITON:", ""),
]
