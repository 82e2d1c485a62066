"""`import vllm` fails on torch 2.1.

It registers fake ops and sets a Dynamo limit, which that torch has neither of. Goes when the floor is torch 2.4.
"""

from vllm_graft.patching import Cut, Replace

EDITS = [
    Replace(
        "_custom_ops.py",
        "",
        "if TYPE_CHECKING: def register_fake",
        "from vllm_graft.engine.compat import register_fake",
    ),
    Cut("worker/model_runner.py", "", after="TModelInputForGPU =", before="class ModelInputForGPU("),
]
