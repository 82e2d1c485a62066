"""Loading a checkpoint can run code from it.

vLLM falls back to `torch.load`, which is not safe before torch 2.6. Goes when that is the floor.
"""

from vllm_graft.patching import Around

EDITS = [
    Around(
        "model_executor/model_loader/loader.py",
        "DefaultModelLoader._prepare_weights",
        "vllm_graft.engine.compat:only_safetensors",
    ),
]
