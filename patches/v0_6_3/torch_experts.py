"""Mixtral and its kind fail without vLLM's compiled MoE ops, which the vendor's library lacks too.

`FusedMoE` has no torch form. Goes when it gets one.
"""

from vllm_graft.patching import Append

EDITS = [
    Append(
        "model_executor/layers/fused_moe/layer.py",
        "UnquantizedFusedMoEMethod",
        """
        def forward(self, **arguments):
            from vllm_graft.models.zoo import fused_moe
            return fused_moe(**arguments)
        """,
    ),
]
