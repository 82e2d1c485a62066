"""Each patch has a test in this folder that fails on trees that lack just that patch. Nothing here imports vLLM."""

import importlib.util
import multiprocessing
import shutil
import sys
from pathlib import Path

import pytest
import torch._dynamo  # noqa: F401 (the slowest imports, done once for all the children)
import transformers.models.qwen3.modeling_qwen3  # noqa: F401

from vllm_graft.patching.series import ASCEND, load_series
from vllm_graft.patching.tree import patch
from vllm_graft.paths import PATCHES

GREEDY = "test_requests.py::test_greedy_tokens"
SYMPTOMS = {
    "admission": ("test_requests.py::test_it_is_refused_and_the_engine_goes_on[bad_words]", "DID NOT RAISE"),
    "attention_metadata": (GREEDY, "FLASH_ATTN"),
    "engine_config": ("test_config.py::test_a_flag_is_refused_by_name[LoRA]", "DID NOT RAISE"),
    "forward_context": (GREEDY, "'ForwardContext' object has no attribute"),
    "no_calls_out": ("test_config.py::test_calls_out[on]", "is_usage_stats_enabled"),
    "no_step_dump": (
        "test_config.py::test_a_failed_step_logs_nothing_that_clients_sent[on]",
        "Dumping scheduler output",
    ),
    "npu_streams": (GREEDY, "torch.cuda.Stream"),
    "private_ranks": ("test_config.py::test_the_ranks_address[on]", "assert True != True"),
    "request_state": (GREEDY, "UvaBuffer"),
    "runner_choice": ("test_config.py::test_the_variable_picks_the_runner[on]", "'NPUModelRunner' == 'AscendRunner'"),
    "safe_server": ("test_config.py::test_the_servers_defaults[on]", "assert (None, ['*'])"),
    "torch_kernels": (GREEDY, "triton"),
}


def test_every_patch_has_a_symptom():
    assert set(SYMPTOMS) == {path.stem for path in PATCHES.glob("ascend/*.py")}


@pytest.fixture(scope="module")
def copies(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trees")
    for package in ASCEND:
        home = Path(importlib.util.find_spec(package).origin).parents[1]
        unfinished = shutil.ignore_patterns("*.pyc.*")  # another test may be writing bytecode
        shutil.copytree(home, folder, ignore=unfinished, dirs_exist_ok=True)
    return folder


def run(folder, test):
    sys.path.insert(0, str(folder))
    here = Path(__file__).parent
    sys.exit(pytest.main(["-q", "--tb=short", f"--confcutdir={here}", f"--basetemp={folder}/tmp", f"{here}/{test}"]))


@pytest.mark.parametrize("name", SYMPTOMS)
def test_it_is_needed(copies, name, capfd):
    for package, version in ASCEND.items():
        patch(
            copies / package, {other: edits for other, edits in load_series(version, package).items() if other != name}
        )
    test, symptom = SYMPTOMS[name]
    child = multiprocessing.get_context("fork").Process(target=run, args=(copies, test))
    child.start()
    child.join()
    output = capfd.readouterr().out
    assert (child.exitcode, symptom in output) == (pytest.ExitCode.TESTS_FAILED, True), output
