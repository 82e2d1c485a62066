"""An aborted prompt counts as cached, a cache hit costs a step for each chunk, and one exception ends the server.

vLLM's scheduler, runner and sampler cannot combine recurrent state, prefix caching, chunks and images, so ours take
their place. Goes when vLLM lets a plugin supply all three.
"""

from vllm_graft.patching import Before

EDITS = [
    Before(
        "engine/llm_engine.py",
        "LLMEngine",
        "def __init__",
        """
        def __new__(cls, *args, **kwargs):
            from vllm_graft.engine.shell import new_engine
            return new_engine(cls, **kwargs)
        """,
    ),
]
