"""A step of over 30 s, or 10 s without a heartbeat, ends the server.

vLLM takes time for death. The server watches the engine's process instead. Goes when vLLM does that.
"""

from vllm_graft.patching import Around, Replace

EDITS = [
    Replace("engine/async_llm_engine.py", "", "ENGINE_ITERATION_TIMEOUT_S =", "ENGINE_ITERATION_TIMEOUT_S = None"),
    Replace(
        "engine/multiprocessing/engine.py",
        "MQLLMEngine.__init__",
        "self.last_alive_threshold =",
        'self.last_alive_threshold = float("inf")',
    ),
    Around(
        "engine/multiprocessing/client.py",
        "MQLLMEngineClient.run_heartbeat_loop",
        "vllm_graft.engine.compat:wait_for_heartbeats",
    ),
]
