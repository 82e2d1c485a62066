"""`import vllm` fails on Triton 3.6, and so does any run with several ranks where Triton is missing.

Two workarounds for Triton 2 reach into internals that have changed. Goes when vLLM drops them.
"""

from vllm_graft.patching import Before, Replace

EDITS = [
    Before(
        "triton_utils/__init__.py",
        "",
        "from vllm.triton_utils.importing",
        """
        from vllm_graft.engine.compat import unchanged as libentry
        from vllm_graft.engine.compat import unchanged as maybe_set_triton_cache_manager
        """,
    ),
    Replace("triton_utils/__init__.py", "", "from vllm.triton_utils.custom_cache_manager", "pass"),
    Replace("triton_utils/__init__.py", "", "from vllm.triton_utils.libentry", "pass"),
]
