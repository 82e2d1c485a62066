"""Compiles the model's kernels for an NVIDIA GPU, without one. Needs a process in which Triton does not interpret."""

import random
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from tests.support import shapes, weightless
from vllm_graft.devices import nvidia
from vllm_graft.engine.forms import Forms
from vllm_graft.engine.memory import Rehearsal
from vllm_graft.engine.plan import Plan
from vllm_graft.kernels.sampling import Draw


def compile_instead_of_launching(capability):
    """Returns the kernels so far, by their hashes."""
    answers = {
        "get_current_device": 0,
        "get_current_stream": 0,
        "get_current_target": GPUTarget("cuda", capability, 32),
    }
    triton.runtime.driver.set_active(mock.Mock(**{f"{name}.return_value": each for name, each in answers.items()}))
    compiled, run = {}, triton.JITFunction.run

    def warm_up(function, *args, **options):
        kernel = run(function, *args, **options | {"warmup": True})
        compiled[kernel.hash] = kernel

    triton.JITFunction.run = warm_up
    return compiled


def check(shape, capability, shared_memory, dtype=torch.bfloat16):
    """The start-up's steps compile all that any later step needs, and it fits the card's shared memory."""
    compiled = compile_instead_of_launching(capability)
    card = SimpleNamespace(name="", major=capability // 10, multi_processor_count=132)
    card.shared_memory_per_block_optin = shared_memory
    with mock.patch("torch.cuda.get_device_properties", return_value=card):
        forms = Forms(device := nvidia.describe())
    with mock.patch("vllm_graft.devices.detect", return_value=device):
        from vllm_graft.kernels.fused import fused_ops
    forms.triton, forms.ops = True, fused_ops(device)
    runner = weightless.runner(shapes.SHAPES[shape] | {"num_hidden_layers": 4}, forms, dtype)
    limits = SimpleNamespace(max_model_len=100_000, max_num_seqs=24, max_num_batched_tokens=8192, most_drafts=7)
    rehearsal, rng = Rehearsal(limits, weightless.BLOCK, None, True), random.Random(0)

    with mock.patch("vllm.distributed.communication_op.get_tp_group") as group:
        group().all_reduce = group().gather = lambda tensor, *_: tensor
        for plan in rehearsal.each_kernel() + rehearsal.worst():
            logits = runner.run(plan).logits
            forms.ops.sample(logits, [Draw()] * len(logits))
        at_start_up = dict(compiled)
        for _ in range(40):
            sizes = [round(2 ** rng.uniform(1, 12)) for _ in range(rng.randrange(3))]
            prompts = [rehearsal.work(n, n + rng.choice([0, 3, 5000]), rng.random() < 0.5) for n in sizes]
            runner.run(Plan(rehearsal.decodes(rng.choice([0, 1, 2, 3, 5, 16]) or not prompts) + prompts))
            runner.run(rehearsal.drafting(rng.randint(1, 4), rng.randint(1, 3), rng.randint(20, 90_000)))
    assert not (late := [kernel.name for key, kernel in compiled.items() if key not in at_start_up]), late
    assert not (large := [kernel.name for kernel in compiled.values() if kernel.metadata.shared > shared_memory]), large
    return compiled
