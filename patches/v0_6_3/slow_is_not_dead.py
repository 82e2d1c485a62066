"""A step of over 30 s, or 10 s without a heartbeat, ends the server. A late report of the engine's start hangs it.

vLLM takes time for death. The server watches the engine's process instead. Goes when vLLM does that.
"""

from vllm_graft.patching import Append, Around, Replace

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
    Append(
        "engine/multiprocessing/client.py",
        "MQLLMEngineClient.__init__",
        "self.tracing_flag = bool(engine_config.observability_config.otlp_traces_endpoint)",
    ),
    Around(
        "engine/multiprocessing/client.py",
        "MQLLMEngineClient._wait_for_server_rpc",
        "vllm_graft.engine.compat:wait_for_start",
    ),
]
