"""Our code and the stand-in, against the files of the real torch-npu."""

import ast
import inspect
import os
import re
import zipfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch_npu
from torch.utils._python_dispatch import TorchDispatchMode

from vllm_graft.paths import PACKAGE

WHEEL = zipfile.ZipFile(os.environ["TORCH_NPU_WHEEL"])
OPS = WHEEL.read("torch_npu/csrc/aten/npu_native_functions_by_codegen.yaml")
BASIC_OPS = WHEEL.read("torch_npu/csrc/aten/npu_native_functions.yaml")
ATB = WHEEL.read("torch_npu/lib/libop_plugin_atb.so")
COMPILED = WHEEL.read("torch_npu/lib/libtorch_npu.so")
DOUBLE = Path(torch_npu.__file__).parent


def names_in(source):
    """What a module defines or imports."""
    names = set()
    for node in ast.parse(source).body:
        match node:
            case ast.FunctionDef() | ast.ClassDef():
                names.add(node.name)
            case ast.Assign():
                names |= set(map(ast.unparse, node.targets))
            case ast.Import() | ast.ImportFrom():
                names |= {alias.asname or alias.name for alias in node.names}
    return names


def exported(source):
    if listed := re.search(r"__all__ = (\[.*?\])", source, re.S):
        return ast.literal_eval(listed[1])
    return [name for name in names_in(source) if not name.startswith("_")]


def real_names(file):
    """With those that it takes from its neighbours by `import *`. A package's modules count too."""
    source, folder = WHEEL.read(f"torch_npu/{file}").decode(), f"torch_npu/{file.removesuffix('__init__.py')}"
    starred = re.findall(r"^from \.(\w+) import \*", source, re.M)
    modules = re.findall(rf"^{folder}(\w+)", "\n".join(WHEEL.namelist()), re.M)
    return names_in(source).union(modules, *(exported(WHEEL.read(f"{folder}{name}.py").decode()) for name in starred))


def parameters(op):
    """From the op's schema, which is in a list of ops or in the library that holds it."""
    schema = re.search(rb"(?:func: |\0)%b\((.*?)\) ->" % op.encode(), OPS + ATB)
    return schema and [part.split("=")[0].split()[-1] for part in schema[1].decode().split(",")]


def runs_on_the_device(op):
    """torch-npu has a kernel for it, or torch makes it of other ops. Any other op takes a trip to the host."""
    keys, names = torch._C.DispatchKey, [op.name().removeprefix("aten::")]
    if op.has_kernel_for_dispatch_key(keys.CompositeExplicitAutogradNonFunctional):  # it calls its `out` variant
        names.append(f"{op.overloadpacket.__name__.removesuffix('_')}.out")
    listed = any(re.search(rb"(func:|-) %b[(\n]" % re.escape(name).encode(), OPS + BASIC_OPS) for name in names)
    return listed or op.has_kernel_for_dispatch_key(keys.CompositeExplicitAutograd)


def test_the_search_can_fail():
    assert {"NPUGraph", "NpuGraph"} & real_names("npu/__init__.py") == {"NPUGraph"}
    assert parameters("npu_rms_norm") == ["self", "gamma", "epsilon"] and not parameters("npu_layer_rms")
    assert not runs_on_the_device(torch.ops.aten.linalg_eig.default)


def test_every_name_that_we_use_exists():
    """Those are ours, and those of `torch.cuda` in the methods of vLLM's that get `torch.npu` in its place."""
    from vllm.v1.worker.gpu import async_utils, model_runner

    sources = [path.read_text() for path in PACKAGE.glob("ascend/*.py")]
    used = {name for source in sources for name in re.findall(r"\btorch[._]npu\.(\w+)", source)}
    for module in (async_utils, model_runner):
        for node in ast.walk(ast.parse(inspect.getsource(module))):
            if isinstance(node, ast.FunctionDef) and "getattr(self, 'torch'" in (code := ast.unparse(node)):
                used |= set(re.findall(r"torch\.cuda\.(\w+)", code))
    assert {"Stream", "Event", "stream", "current_stream", "synchronize"} <= used <= real_names("npu/__init__.py")


@pytest.mark.parametrize("file", ["npu/__init__.py", "npu/memory.py", "npu/streams.py", "op_plugin/atb/_atb_ops.py"])
def test_the_stand_in_has_only_real_names(file):
    ours = names_in((DOUBLE / file).read_text()) - {"contextlib", "itertools", "types", "_TOTAL", "_used", "_nothing"}
    assert ours - {"__all__"} <= real_names(file)


def test_the_stand_in_has_only_real_ops_methods_and_types():
    ops = {name: op for name, op in vars(torch_npu).items() if "npu_" in name}
    assert len(ops) > 8
    for name, op in ops.items():
        ours, theirs = inspect.signature(op).parameters, parameters(name)
        in_order = [each.name for each in ours.values() if each.kind != each.KEYWORD_ONLY]
        assert set(ours) <= set(theirs) and in_order == theirs[: len(in_order)]
    classes = ast.parse(WHEEL.read("torch_npu/npu/streams.py")).body
    methods = {node.name: names_in(ast.unparse(node.body)) for node in classes if isinstance(node, ast.ClassDef)}
    for kind in (torch.npu.Stream, torch.npu.Event):
        assert {name for name in vars(kind) if not name.startswith("_")} <= methods[kind.__name__]
    assert "dynamic_profile" in real_names("profiler/__init__.py")
    assert all(name in COMPILED for name in (b"_NPUTaskGroupHandle", b"_distributed_c10d", b"ProcessGroupHCCL"))


def test_the_forms_read_nothing_back_and_use_only_ops_that_the_device_has():
    """On the device `meta`, a host read fails, and so does arithmetic with a tensor of the host's."""
    from vllm import SamplingParams
    from vllm.v1.worker.gpu.input_batch import InputBuffers

    from vllm_graft.ascend import logits, sampler, steps
    from vllm_graft.ascend.block_tables import AscendBlockTables

    device, used = torch.device("meta"), set()

    class Note(TorchDispatchMode):
        def __torch_dispatch__(self, op, _types, args=(), kwargs=None):
            if not op.is_view:
                used.add(op)
            return op(*args, **kwargs or {})

    def ints(*shape):
        return torch.zeros(shape, dtype=torch.int32, device=device)

    two, three, scores = ints(2), ints(3), ints(2, 64).float()
    penalties = dict.fromkeys(["repetition_penalty", "frequency_penalty", "presence_penalty"], two.float())
    metadata = SimpleNamespace(idx_mapping=two, prompt_bin_mask=ints(2, 2), output_bin_counts=ints(2, 64), **penalties)
    options = {"top_p": 0.5, "min_p": 0.1, "presence_penalty": 1, "logit_bias": {0: 1}, "min_tokens": 1, "logprobs": 1}
    rules = [sampler.Rules(SamplingParams(top_k=k, stop_token_ids=[1], **options), 0, 64, device) for k in (0, 2)]
    sizes = {"max_num_reqs": 2, "max_num_batched_tokens": 8, "max_model_len": 8}
    tables = AscendBlockTables(block_sizes=[4], **sizes, device=device, pin_memory=False)
    buffers = InputBuffers(2, 8, 8, 64, torch.half, device, False)
    with Note():
        steps.prepare_prefill_inputs(ints(8), two, two, three, ints(2, 8), two, two)
        steps.prepare_pos_seq_lens(two, three, two, ints(8).long(), two)
        steps.combine_sampled_and_draft_tokens(ints(8), two, ints(2, 1).long(), three, two, two)
        steps.post_update(two, two, ints(2, 1).long(), ints(2, 64), ints(2, 1).long(), two, two, three)
        tables.append_block_ids([1], [[0, 1]], [[7]], [True])
        tables.gather_block_tables(two)
        tables.compute_slot_mappings(three, ints(8).long())
        logits.bincount(ints(8), 5, 3, two, ints(64))
        logits.apply_grammar_bitmask(scores, ["a", "b"], ["b"], np.zeros((1, 2), np.int32), buffers)
        sampler.AscendSampler("raw_logprobs")(scores, sampler.Batch(metadata, rules, [0, 0]))
    assert torch.ops.aten.searchsorted.Tensor in used
    assert [op for op in used if not runs_on_the_device(op)] == []
