"""Runner v2's request state, for a device that cannot read host memory in place."""

from typing import Any

import numpy as np
import torch
from vllm.v1.utils import CpuGpuBuffer
from vllm.v1.worker.gpu.states import RequestState

from vllm_graft.ascend import logits
from vllm_graft.ascend.sampler import Rules
from vllm_graft.errors import UnsupportedError


class AscendRequestState(RequestState):
    """`prefill_token_ids` is a pair of buffers. `num_computed_tokens_cpu` equals the device's count between steps."""

    bincount = staticmethod(logits.bincount)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.num_speculative_steps:
            raise UnsupportedError("speculative decoding: only the device would know how many drafts were rejected")
        self.num_computed_tokens_cpu = torch.zeros(self.max_num_reqs, dtype=torch.int32, device="cpu")
        self.rules: dict[str, Rules] = {}

    def UvaBuffer(self, *size: int, dtype: torch.dtype) -> CpuGpuBuffer:
        return CpuGpuBuffer(*size, dtype=dtype, device=self.device, pin_memory=self.pin_memory)

    def add_request(
        self,
        req_id: str,
        prompt_len: int,
        prefill_token_ids: list[int],
        num_computed_tokens: int,
        sampling_params: Any,
        lora_request: Any,
    ) -> None:
        self.remove_request(req_id)  # a reset of the prefix cache preempts requests without telling the runner
        # The row goes up first, as vLLM's method builds the penalty statistics from the device's copy.
        slot, table = self.free_indices[-1], self.prefill_token_ids
        row = slot, slice(len(prefill_token_ids))
        table.np[row] = prefill_token_ids
        table.gpu[row].copy_(table.cpu[row], non_blocking=True)
        super().add_request(req_id, prompt_len, table.np[row], num_computed_tokens, sampling_params, lora_request)
        self.num_computed_tokens_cpu.numpy()[slot] = num_computed_tokens
        self.rules[req_id] = Rules(sampling_params, prompt_len, self.vocab_size, self.device)

    def remove_request(self, req_id: str) -> None:
        super().remove_request(req_id)
        self.rules.pop(req_id, None)

    def computed(self, slots: np.ndarray) -> np.ndarray:
        return self.num_computed_tokens_cpu.numpy()[slots]

    def advance(self, slots: np.ndarray, counts: np.ndarray) -> None:
        self.num_computed_tokens_cpu.numpy()[slots] += counts
