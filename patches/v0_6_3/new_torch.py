"""`import vllm` fails on torch 2.16, which has no `torch.jit.script`.

Four small functions are decorated with it, and are right without it. Goes when vLLM drops the decorator.
"""

from vllm_graft.patching import Before

EDITS = [
    Before(
        "model_executor/__init__.py",
        "",
        "from vllm.model_executor.parameter",
        """
        from vllm_graft.engine.compat import allow_jit_script
        allow_jit_script()
        """,
    ),
]
