"""One rank. vLLM's executors start it and call these methods, on a CPU as on a GPU."""

import functools
import multiprocessing
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from tqdm import tqdm
from vllm import distributed
from vllm.logger import init_logger
from vllm.model_executor import set_random_seed

from vllm_graft import devices
from vllm_graft.devices.device import AllReduce, torch_all_reduce
from vllm_graft.devices.group import meet
from vllm_graft.engine import memory, rules, sampler
from vllm_graft.engine.forms import Forms
from vllm_graft.engine.graphs import PROMPT_ROWS, Output
from vllm_graft.engine.network import own_address
from vllm_graft.engine.plan import Plan
from vllm_graft.engine.prefix_cache import Capacity
from vllm_graft.engine.ranks import FatalError, Ranks, Shape
from vllm_graft.engine.runner import Runner
from vllm_graft.errors import GraftError
from vllm_graft.models.loading import load_model

logger = init_logger("vllm.graft")
T = TypeVar("T")


def join_ranks(worker: Any) -> torch.device:
    """Binds a worker, ours or vLLM's, to its device and to the other ranks."""
    kind = devices.describe(worker.device_config.device_type)
    device = torch.device("cpu") if kind.torch_type == "cpu" else torch.device(kind.torch_type, worker.local_rank)
    if device.type != "cpu":
        devices.runtime(device).set_device(device)
    for change in worker.model_config.changes if worker.rank == 0 else ():
        logger.warning("%s", change)
    if parent := multiprocessing.parent_process():  # a killed parent must not leave the device occupied
        threading.Thread(target=_exit_after, args=(parent,), daemon=True).start()
        tqdm.set_lock(threading.RLock())  # its own is a semaphore, which a terminated process would leave behind
    count, rendezvous = worker.parallel_config.world_size, worker.distributed_init_method
    meet(rendezvous, worker.rank, count, kind.collectives, own_address())
    distributed.init_distributed_environment(count, worker.rank, rendezvous, worker.local_rank, kind.collectives)
    distributed.ensure_model_parallel_initialized(count, 1)
    if count > 1:
        group = distributed.get_tp_group()
        group.all_reduce = functools.partial(
            _summed, _checked_all_reduce(kind, group, device, worker.model_config.dtype)
        )
    set_random_seed(worker.model_config.seed)
    return device


def _checked_all_reduce(kind: devices.Device, group: Any, device: torch.device, dtype: torch.dtype) -> AllReduce:
    """The device's own if it sums rightly on every rank, at a decode's size and at a prompt's."""
    reduce, right = kind.all_reduce(group.device_group), torch.ones(1)
    for rows in (1, 1024):
        pattern = (torch.arange(rows * 2048, device=device) % 7).view(rows, -1).to(dtype)
        reduce(total := pattern * (1 + (group.rank_in_group == 0)))
        right *= torch.equal(total, pattern * (group.world_size + 1))
    torch.distributed.all_reduce(right, torch.distributed.ReduceOp.MIN, group=group.cpu_group)
    if not right:
        logger.warning("The device's own all-reduce gives wrong sums, so torch's serves")
    return reduce if right else torch_all_reduce(group.device_group)


def _summed(all_reduce: AllReduce, tensor: torch.Tensor) -> torch.Tensor:
    all_reduce(tensor)
    return tensor


def _exit_after(parent: Any) -> None:
    parent.join()
    os._exit(1)


class Worker:
    def __init__(self, rank: int, local_rank: int, distributed_init_method: str, **configs: Any) -> None:
        self.rank, self.local_rank, self.distributed_init_method = rank, local_rank, distributed_init_method
        self.configs = configs
        self.model_config, self.cache_config = configs["model_config"], configs["cache_config"]
        self.parallel_config, self.device_config = configs["parallel_config"], configs["device_config"]
        self.scheduler_config = configs["scheduler_config"]
        self.parallel_config.rank = rank

    def init_device(self) -> None:
        self.device = join_ranks(self)
        self.ranks = Ranks(self.device)
        self.free_at_start = 0 if self.device.type == "cpu" else devices.runtime(self.device).mem_get_info()[0]

    def load_model(self) -> None:
        kind = devices.describe(self.device.type)
        forms = Forms(kind)
        for name, verdict in forms.choose_ops(self.device, self.model_config.dtype).items():
            if self.rank == 0:
                logger.info("The vendor's op %s %s", name, verdict)
        self.runner = Runner(load_model(self.configs, self.device, forms.ops), forms, self.device)
        forms.time_precisions(self.runner.model.attention[0], self.device)
        self.graphs = self.device.type == "cuda" and self.runner.forms.triton and not self.model_config.enforce_eager
        if self.rank == 0:
            attention = self.runner.forms.describe(self.runner.model.attention[0])
            logger.info("Device: %s, %s. Attention: %s", kind.name, self.model_config.dtype, attention)

    @devices.inferring
    def determine_num_available_blocks(self) -> tuple[int, int]:
        with self._in_lockstep():
            room, model = self.ranks.least(self._room()), self.runner.model
            least = memory.least_room(self.runner, self.model_config.max_model_len, self.cache_config.block_size)
            if room < least and model.carried and self.cache_config.num_gpu_blocks_override is None:
                logger.warning("The draft head is left out, to make room for a context of --max-model-len")
                model.drop_draft_head()
                self.runner = Runner(model, self.runner.forms, self.device)
                room = self.ranks.least(self._room())
        self.capacity = memory.divide(room, self.runner, self.cache_config, self.scheduler_config)
        return self.capacity.blocks, self.capacity.host_blocks

    def _room(self) -> int:
        runner, vision, block_size = self.runner, self.runner.model.vision, self.cache_config.block_size
        image, guesses = vision.largest_image if vision else None, bool(runner.model.carried)
        rehearsal = memory.Rehearsal(self.scheduler_config, block_size, image, guesses)
        gpu = devices.runtime(self.device)
        runner.allocate(rehearsal.capacity)
        self._collectives = self.ranks.begin_step()  # the pattern of every step, for one token
        runner.run(Plan([rehearsal.work(1, 1)]))
        with_a_guess = self.ranks.begin_step()
        if guesses:
            runner.run(rehearsal.drafting(1, 1, 2))
        self._guess_collectives = with_a_guess[: -len(self._collectives)]
        self.ranks.begin_step()

        if self.device.type == "cpu":
            return memory.cpu_room(memory.least_room(runner, rehearsal.length, block_size))
        try:
            working = memory.peak_of(lambda: self._rehearse(rehearsal.each_kernel() + rehearsal.worst()), gpu)
        except torch.cuda.OutOfMemoryError:
            raise GraftError(
                "a full step does not fit in memory: lower --max-num-batched-tokens or --max-num-seqs"
            ) from None
        if self.graphs:  # they keep memory of their own
            largest = rehearsal.decodes(rehearsal.sequences), [rehearsal.work(PROMPT_ROWS[-1], 4096, neighbours=True)]
            working += memory.peak_of(lambda: [runner.run(Plan(work)) for work in largest], gpu)
        working += rehearsal.sequences * rules.bytes_per_sequence(self.model_config.get_vocab_size())
        runner.allocate(Capacity(block_size, 0))
        gpu.empty_cache()
        return memory.gpu_room(self.free_at_start, self.cache_config.gpu_memory_utilization, working, gpu)

    def _rehearse(self, plans: list[Plan]) -> None:
        for plan in plans:
            if (logits := self.runner.run(plan).logits) is not None:
                sampler.rehearse(self.runner.forms.ops.sample, logits, sum(1 + work.drafts for work in plan.work))
            del logits

    @devices.inferring
    def initialize_cache(self, num_gpu_blocks: int, num_cpu_blocks: int) -> None:
        self.runner.allocate(self.capacity)
        if self.graphs:
            config = self.scheduler_config
            sequences = min(config.max_num_seqs, self.capacity.states or self.capacity.blocks)
            limits = sequences, config.most_drafts, config.max_model_len, config.max_num_batched_tokens
            logger.info("Captured %d CUDA graphs", self.runner.graphs.capture(*limits))
        set_random_seed(self.model_config.seed)

    @devices.inferring
    def execute_model(self, plan: Plan | None) -> Output | str | None:
        """On rank 0: runs a plan on all ranks. Text is why that failed."""
        self.ranks.send(plan)
        return self._attempt(plan) if plan else None

    @devices.inferring
    def start_worker_execution_loop(self) -> None:
        with self._in_lockstep():
            while plan := self.ranks.receive():
                self._attempt(plan)

    @contextmanager
    def _in_lockstep(self) -> Iterator[None]:
        """Ends a failed rank, which rank 0 watches for. It would never read an exception from inside a collective."""
        try:
            yield
        except Exception:
            if self.rank == 0:
                raise
            logger.critical("Rank %d stops", self.rank, exc_info=True)
            os._exit(1)

    @devices.inferring
    def guarded(self, run: Callable[[], T]) -> T | str:
        """For a part of a step that has no collectives. Text is why it failed."""
        return self._guarded(run, list)

    def _attempt(self, plan: Plan) -> Output | str:
        self.ranks.begin_step()
        return self._guarded(lambda: self.runner.run(plan), lambda: self._collectives_of(plan))

    def _guarded(self, run: Callable[[], T], collectives: Callable[[], list[Shape]]) -> T | str:
        try:
            return run()
        except FatalError:
            raise
        except Exception as error:
            logger.exception("A step failed on rank %d", self.rank)
            cause = "out of memory" if isinstance(error, torch.cuda.OutOfMemoryError) else type(error).__name__
        # Out here, the exception no longer keeps the step's tensors alive.
        self.ranks.finish_failed_step(collectives() if self.ranks.count > 1 else [])
        return cause

    def _collectives_of(self, plan: Plan) -> list[Shape]:
        images = [image for work in plan.work for image in work.images if image.pixels]
        tokens, logits = sum(len(work.tokens) for work in plan.work), sum(work.logits for work in plan.work)
        (*reduces, (gathered, logit_type)), vision = self._collectives, self.runner.model.vision
        return [
            *((shape, self.model_config.dtype) for image in images if vision for shape in vision.reduces(image)),
            *(((len(plan.work), *shape[1:]), dtype) for shape, dtype in self._guess_collectives * plan.guesses),
            *(((tokens, *shape[1:]), dtype) for shape, dtype in reduces),
            ((logits, *gathered[1:]), logit_type),
        ]
