"""On PYTHONPATH, makes Qwen's attention misbehave on the last rank when a step holds one of these runs of tokens."""

import os
import time

RAISES, SLEEPS, CRASHES = [1, 2, 1], [1, 3, 1], [1, 4, 1]

if __name__ == "sitecustomize":
    import torch.distributed as dist

    from vllm_graft.models.qwen_layers import GatedAttention

    attend = GatedAttention.__call__

    def faulty(self, x, step):
        tokens = step.batch.tokens.tolist()
        found = (
            [tokens[at : at + 3] for at in range(len(tokens))] if dist.get_rank() == dist.get_world_size() - 1 else []
        )
        if RAISES in found:
            raise RuntimeError("an internal detail")
        if SLEEPS in found:
            time.sleep(5)
        if CRASHES in found:
            os._exit(7)
        return attend(self, x, step)

    GatedAttention.__call__ = faulty
