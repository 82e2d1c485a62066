"""vLLM's own worker, able to run on a CPU too. It serves the models that our runner does not."""

import torch
from vllm.worker import worker

from vllm_graft.engine import memory
from vllm_graft.engine.worker import join_ranks
from vllm_graft.models import settings_files


class Worker(worker.Worker):
    def init_device(self) -> None:
        self.device = join_ranks(self)
        if self.device.type == "cuda":
            self.init_gpu_memory = torch.cuda.mem_get_info()[0]

    def load_model(self) -> None:
        with settings_files.reading(self.model_config.model):
            super().load_model()

    def determine_num_available_blocks(self) -> tuple[int, int]:
        if self.device.type == "cuda":
            return super().determine_num_available_blocks()
        block = self.get_cache_block_size_bytes()
        one_context = -(-self.model_config.max_model_len // self.cache_config.block_size) * block
        return memory.cpu_room(one_context) // block, int(self.cache_config.swap_space_bytes // block)
