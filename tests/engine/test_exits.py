"""However several ranks come to their end, the log gives its cause and nothing else."""

from pathlib import Path

import pytest

from tests.support import tiny
from tests.support.exits import assert_quiet, message
from tests.support.server import serve
from tests.support.trees import environment, python

pytestmark = pytest.mark.slow
LATE_READS = """
import time
from multiprocessing.connection import Connection

receive = Connection._recv
Connection._recv = lambda self, size: time.sleep(0.1) or receive(self, size)
"""


@pytest.fixture
def busy(tmp_path_factory):
    """On PYTHONPATH, this folder makes threads late to read their pipes, as on a busy machine."""
    (folder := tmp_path_factory.mktemp("busy")).joinpath("sitecustomize.py").write_text(LATE_READS)
    return folder


def test_weights_that_do_not_load(busy, tmp_path):
    for path in Path(tiny.altered("dense", tmp_path)).glob("*.safetensors"):
        path.unlink()
    assert "is the download complete" in message("serve", str(tmp_path), "-tp", "2", **environment(busy))


@pytest.mark.parametrize("model", ["dense", "llama"])
def test_sigterm(busy, model):
    with serve(tiny.checkpoint(model), "-tp", 2, env=environment(busy)) as server:
        server.process.terminate()
        assert server.process.wait() == 0
        assert_quiet(server.log)


def test_a_program_that_drops_its_engine_and_ends(busy):
    start = "engine.start(tiny.checkpoint('dense'), tensor_parallel_size=2)"
    result = python(f"from tests.support import engine, tiny; {start}.llm_engine.model_executor.shutdown()", busy)
    assert result.returncode == 0, result.stdout
    assert_quiet(result.stdout)
