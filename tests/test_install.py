"""`vllm-graft serve`, from a checkout and from installations outside it."""

import os
import shutil
import subprocess
import sys
import sysconfig

import pytest

from tests.support import tiny
from tests.support.server import assert_answers, serve
from tests.support.trees import ROOT, contents, environment, original_tree, tree_without

COMMAND = [sys.executable, "-m", "vllm_graft", "serve"]


def outside(folder):
    """An environment that knows nothing of the checkout, but shares the model cache."""
    from huggingface_hub.constants import HF_HOME

    inherited = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "TRITON_INTERPRET")}
    return inherited | {"XDG_CACHE_HOME": str(folder / "cache"), "HF_HOME": HF_HOME}


@pytest.fixture
def clone(tmp_path):
    """A repository of the working tree's files."""
    listing = ["git", "ls-files", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listing, cwd=ROOT, text=True).splitlines():
        if (ROOT / name).exists():
            (tmp_path / "clone" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, tmp_path / "clone" / name)
    commit = "git init -q && git add . && git -c user.name=test -c user.email=test@localhost commit -qm test"
    subprocess.run(commit, shell=True, cwd=tmp_path / "clone", check=True)
    return tmp_path / "clone"


@pytest.mark.floor
def test_with_no_arguments_it_serves_a_chat_model():
    with serve(command=COMMAND) as server:
        assert_answers(server)


@pytest.mark.slow
def test_a_fresh_clone(clone, tmp_path):
    with serve(command=[clone / "scripts/serve"], env=outside(tmp_path), cwd=tmp_path) as server:
        assert_answers(server)
    assert (clone / "vllm/0.6.3/vllm.graft").exists()


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installation_outside_the_checkout(clone, tmp_path, source):
    """It borrows this environment's libraries, which are gigabytes. `test_a_fresh_clone` installs them."""

    def run(*command):
        subprocess.run(command, env=outside(tmp_path), cwd=tmp_path, check=True)

    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", "dist", clone)  # by way of the source release
    run(sys.executable, "-m", "venv", "venv")
    (next(tmp_path.glob("venv/lib/*/site-packages")) / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    package = next(tmp_path.glob("dist/*.whl")) if source == "wheel" else f"git+file://{clone}"
    run("venv/bin/pip", "install", "--quiet", "--no-compile", package)
    shutil.rmtree(clone)
    with serve(command=["venv/bin/vllm-graft", "serve"], env=outside(tmp_path), cwd=tmp_path) as server:
        assert_answers(server)
    assert (tmp_path / "cache/vllm-graft/vllm/0.6.3/vllm.graft").exists()


def test_an_installed_vllm_is_never_edited_unasked(tmp_path):
    original_tree(tmp_path)
    before = contents(tmp_path)
    with serve(tiny.checkpoint("llama"), command=COMMAND, env=environment(tmp_path)) as server:
        assert "is not patched, so the pinned source serves" in server.log
    assert contents(tmp_path) == before


def test_an_installed_vllm_with_other_patches_is_refused(tmp_path):
    tree_without("tune_tiles", tmp_path)
    result = subprocess.run(COMMAND, env=environment(tmp_path), capture_output=True, text=True)
    assert (result.returncode, "run `vllm-graft patch`" in result.stderr) == (1, True)
