"""Decides how large the caches can be, after running the worst steps that the scheduler can make."""

import gc
from collections.abc import Callable
from typing import Any

import numpy as np
from vllm import envs

from vllm_graft.engine.plan import Plan, Work
from vllm_graft.engine.prefix_cache import Capacity
from vllm_graft.engine.runner import Runner
from vllm_graft.engine.scheduler import DRAFTED_ROWS, SCORED_ROWS, most_drafts_for
from vllm_graft.errors import GraftError
from vllm_graft.models.images import Image
from vllm_graft.models.interface import GUESS

GIB = 1 << 30
_CPU_CACHE_GIB = 4
_MARGIN = 384 << 20  # for fragmentation, and what libraries allocate outside torch later
_SPARE_SNAPSHOTS = 192


class Rehearsal:
    """Plans that need only a small cache: their block tables go round and round in it."""

    def __init__(self, config: Any, block_size: int, largest_image: Image | None, guesses: bool) -> None:
        self.block_size, self.image = block_size, largest_image
        self.length, self.sequences = config.max_model_len, config.max_num_seqs
        self.tokens = config.max_num_batched_tokens
        self.most_drafts, self.draft = config.most_drafts, GUESS if guesses else 0
        self.capacity = Capacity(block_size, self.tokens // block_size + 2, states=2)

    def work(self, count: int, length: int, neighbours: bool = False, **options: Any) -> Work:
        length = min(length, self.length)
        count = min(count, length, self.tokens)
        blocks = np.arange(-(-length // self.block_size)) % self.capacity.blocks
        tokens = np.random.default_rng(0).integers(256, size=count).tolist()
        return Work(tokens, length - count, blocks if neighbours else blocks[::-1].copy(), **options)

    def decodes(self, count: int) -> list[Work]:
        return [self.work(1, self.length), *[self.work(1, 512)] * (count - 1)][:count]

    def drafting(self, sequences: int, drafts: int, length: int) -> Plan:
        work = self.work(1, max(1, length - drafts), logits=1 + drafts, drafts=drafts, spares=[1] * drafts)
        work.tokens += [self.draft] * drafts
        work.blocks = np.resize(work.blocks, len(work.blocks) + drafts)
        return Plan([work] * sequences)

    def each_kernel(self) -> list[Plan]:
        """Short steps that reach every variant of the Triton kernels, so that no request waits for the compiler."""
        steps = [[self.work(1, 8192), self.work(40, 8192)], [self.work(40, 64, neighbours=True)]]
        steps += [[self.work(1, 1)] * count for count in range(1, 1 + min(4, self.tokens))]  # matrices times a few rows
        steps += [[self.work(4**power, 4**power)] for power in range(2, 7)]  # each class of expert tiles
        return [Plan(work) for work in steps] + [self.drafting(1, 1, 64)] * bool(self.most_drafts and self.tokens > 1)

    def worst(self) -> list[Plan]:
        """A full chunk on the longest context with the largest image; then that beside all the decodes; then drafts."""
        plans = []
        for decodes in sorted({0, self.sequences - 1}):
            work, left = self.decodes(decodes), self.tokens - decodes
            while left and len(work) < self.sequences:  # a budget larger than the context takes several sequences
                chunk = self.work(left, self.length)
                chunk.snapshots = [(chunk.position + len(chunk.tokens) // 2 + 1, 1)]
                work.append(chunk)
                left -= len(chunk.tokens)
            work[-1].logits = min(len(work[-1].tokens), SCORED_ROWS)
            work[-1].images = [self.image.at(work[-1].position)] if self.image else []
            plans.append(Plan(work))
        for sequences in {1, min(self.sequences, DRAFTED_ROWS // 2)} if self.most_drafts else ():
            plans.append(self.drafting(sequences, min(self.most_drafts, most_drafts_for(sequences)), self.length))
        return plans


def cpu_room(least: int) -> int:
    """vLLM's variable if it is set; otherwise a few GiB, or what one full context needs."""
    return envs.VLLM_CPU_KVCACHE_SPACE * GIB or max(_CPU_CACHE_GIB * GIB, least)


def peak_of(run: Callable[[], object], gpu: Any) -> int:
    """The most GPU memory that `run` takes on top of what stays."""
    gc.collect()
    gpu.empty_cache()
    gpu.reset_peak_memory_stats()
    run()
    gpu.synchronize()
    peak = gpu.max_memory_reserved()
    gpu.empty_cache()
    return peak - gpu.memory_reserved()


def gpu_room(free_at_start: int, utilization: float, working_memory: int, gpu: Any) -> int:
    free, total = gpu.mem_get_info()
    return int(min(total * utilization - (free_at_start - free), free - _MARGIN)) - working_memory


def least_room(runner: Runner, length: int, block_size: int) -> int:
    """One full context and one state, with the scratch places."""
    block, state = _place_bytes(runner)
    return (-(-length // block_size) + 1) * block + 2 * state


def divide(room: int, runner: Runner, cache_config: Any, scheduler_config: Any) -> Capacity:
    """After one full context, states get up to half of the device's room and a quarter of the host's."""
    block, state = _place_bytes(runner)
    block_size, length = cache_config.block_size, scheduler_config.max_model_len
    spare = room - least_room(runner, length, block_size)
    if spare < 0 and cache_config.num_gpu_blocks_override is None:
        raise GraftError(
            f"a context of {length} tokens needs {(room - spare) / GIB:.2f} GiB of cache, and {max(room, 0) / GIB:.2f} "
            "GiB are left. Lower --max-model-len, --max-num-batched-tokens or --max-num-seqs, "
            "or raise --gpu-memory-utilization or -tp"
        )
    host_room = int(cache_config.swap_space_bytes) if cache_config.enable_prefix_caching else 0
    states = host_states = 0
    if state:
        sequences = scheduler_config.max_num_seqs
        useful = 2 * sequences + _SPARE_SNAPSHOTS if cache_config.enable_prefix_caching else sequences
        useful += 2 * DRAFTED_ROWS * bool(scheduler_config.most_drafts)
        states = cache_config.state_slots or min(useful, 1 + max(spare, 0) // 2 // state)
        host_states = host_room // 4 // state
    blocks = cache_config.num_gpu_blocks_override or (room - (states + 1) * state) // block - 1
    if blocks * block_size < length:
        raise GraftError(f"the cache holds {max(blocks, 0) * block_size} tokens, fewer than --max-model-len {length}")
    return Capacity(block_size, blocks, (host_room - host_states * state) // block, states, host_states)


def _place_bytes(runner: Runner) -> tuple[int, int]:
    return sum(kv.place_bytes for kv in runner.kv_layouts), sum(state.place_bytes for state in runner.state_layouts)
