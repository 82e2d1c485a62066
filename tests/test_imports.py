"""Imports run one way."""

import ast
import graphlib
import sys

import pytest

from tests.support.trees import ROOT

SOURCE = ROOT / "src/vllm_graft"
# Each part may import itself and those before it.
PARTS = """
    __init__ errors paths settings hooks patching download vendoring submit parsers bench devices kernels doctor
    models engine api ascend cli __main__
"""
ORDER = PARTS.split()


def imports_of(path):
    run = [node for node in ast.parse(path.read_text()).body if not ast.unparse(node).startswith("if TYPE_CHECKING")]
    for node in ast.walk(ast.Module(run, [])):
        if isinstance(node, ast.Import | ast.ImportFrom):
            yield from (".".join(filter(None, [getattr(node, "module", None), name.name])) for name in node.names)


IMPORTS = {
    ".".join(path.relative_to(SOURCE).with_suffix("").parts): set(imports_of(path)) for path in SOURCE.rglob("*.py")
}


def used_by(part):
    return {name for module, names in IMPORTS.items() if module.split(".")[0] == part for name in names}


@pytest.mark.parametrize("part", sorted({module.split(".")[0] for module in IMPORTS}))
def test_a_part_uses_only_those_before_it(part):
    ours = {name.split(".")[1] for name in used_by(part) if name.startswith("vllm_graft.")}
    assert ours <= set(ORDER[: ORDER.index(part) + 1])
    if part not in ("models", "engine", "api", "ascend"):
        assert "vllm" not in {name.split(".")[0] for name in used_by(part)}


def test_patching_needs_only_the_standard_library():
    assert {name.split(".")[0] for name in used_by("patching")} - sys.stdlib_module_names == {"vllm_graft"}


def test_no_modules_import_each_other():
    def modules(names):
        own = {name.removeprefix("vllm_graft.") for name in names if name.startswith("vllm_graft.")}
        return {name if name in IMPORTS else name.rpartition(".")[0] for name in own}

    graph = {module: modules(names) for module, names in IMPORTS.items()}
    assert set(graphlib.TopologicalSorter(graph).static_order()) >= set(IMPORTS)
