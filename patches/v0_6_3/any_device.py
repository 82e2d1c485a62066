"""On a CPU, start-up fails: the device cannot be inferred, and CUDA memory is measured and pinned.

vLLM takes its platform from NVML and from the name of its wheel, not from what torch can use. Goes when it asks torch.
"""

from vllm_graft.patching import Around, Before

EDITS = [
    Before(
        "platforms/__init__.py",
        "",
        "if is_tpu:",
        """
        from vllm_graft.devices import detect
        is_cuda, is_cpu = (detect().torch_type == kind for kind in ("cuda", "cpu"))
        """,
    ),
    Around("utils.py", "is_pin_memory_available", "vllm_graft.engine.compat:can_pin_memory"),
    Around("utils.py", "DeviceMemoryProfiler.current_memory_usage", "vllm_graft.engine.compat:memory_in_use"),
]
