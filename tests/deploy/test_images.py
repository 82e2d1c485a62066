"""Builds the real Dockerfiles with buildah, on bases made here, and runs what they give."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
import yaml

from tests.support import talker
from tests.support.server import stop
from tests.support.trees import ROOT, original_tree
from vllm_graft.cli import main

pytestmark = [pytest.mark.slow, pytest.mark.images, pytest.mark.xdist_group("images"), pytest.mark.timeout(1200)]
OWN_NETWORK = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]
VENDOR_PACKAGES = "/usr/local/corex/lib64/python3/dist-packages"


def output(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, (result.stdout + result.stderr)[-6000:]
    return result.stdout.strip()


@pytest.fixture(scope="module")
def debian(tmp_path_factory):
    """A base with Python and pip, in a store of the tests' own."""
    folder = tmp_path_factory.mktemp("images")
    (folder / "storage.conf").write_text(
        f'[storage]\ndriver = "overlay"\ngraphroot = "{folder}/store"\nrunroot = "{folder}/run"\n'
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CONTAINERS_STORAGE_CONF", str(folder / "storage.conf"))
        patch.setenv("BUILDAH_ISOLATION", "chroot")
        output("mmdebstrap", "--variant=apt", "--include=python3-pip", "bookworm", folder / "base.tar")
        output("buildah", "add", container := output("buildah", "from", "scratch"), folder / "base.tar", "/")
        output("buildah", "commit", "--rm", container, "localhost/debian")
        yield "localhost/debian"
        output("buildah", "rm", "--all")
        output("buildah", "rmi", "--all", "--force")


def with_this_machines_pip(base):
    """Arguments that let a build use the certificates and the local wheels that pip uses here.

    The variables go into a base, since buildah 1.28 keeps those of `build --env` from RUN.
    """
    settings = {name: value for name, value in os.environ.items() if name.startswith(("PIP_", "SSL_CERT_FILE"))}
    container = output("buildah", "from", "--pull-never", base)
    for name, value in settings.items():
        output("buildah", "config", f"--env={name}={value}", container)
    output("buildah", "commit", "--rm", container, f"{base}-pip")
    paths = {value for value in settings.values() if value.startswith("/") and Path(value).exists()}
    return [f"--build-arg=BASE={base}-pip", "--pull-never", *(f"--volume={path}:{path}:ro" for path in paths)]


@contextlib.contextmanager
def running(image, command, log, *options):
    """Runs the image with the talking model at /model. Yields the prefix of a command that can reach it."""
    container = output("buildah", "from", "--pull-never", image)
    run = ["buildah", "run", f"--volume={talker.checkpoint()}:/model:ro", *options, container, "--", *command]
    with log.open("w") as file:
        process = subprocess.Popen([*OWN_NETWORK, *run], stdout=file, stderr=file, start_new_session=True)
    try:
        while "Serving llm on 0.0.0.0 port 8000" not in log.read_text():
            assert process.poll() is None, log.read_text()[-6000:]
            time.sleep(0.5)
        yield ["nsenter", "--net", f"--target={process.pid}"]
    finally:
        stop(process)


def conformance(beside, *arguments):
    command = [sys.executable, "-m", "pytest", "-q", "tests/api/test_conformance.py", "--port=8000", *arguments]
    return output(*beside, *command, cwd=ROOT)


def test_the_dockerfile_on_a_base_without_vllm(debian, tmp_path):
    arguments = with_this_machines_pip(debian)
    output(ROOT / "scripts/build-image", "cpu", *arguments, env=os.environ | {"BUILDER": "buildah"})
    config = json.loads(output("buildah", "inspect", "--type=image", "vllm-graft:cpu"))["Docker"]["config"]
    assert (config["User"], config["Labels"]["org.opencontainers.image.title"]) == ("10001", "vllm-graft")

    for path in Path(talker.checkpoint()).iterdir():
        path.chmod(0o644)
    with running("vllm-graft:cpu", config["Cmd"], tmp_path / "log") as beside:
        assert "2 passed" in conformance(beside, "-k", "test_reasoning_and_content")
        output(*beside, *config["Healthcheck"]["Test"][1:])
    assert subprocess.run([*OWN_NETWORK, *config["Healthcheck"]["Test"][1:]], capture_output=True).returncode == 1


def stand_in(debian, tree, name):
    """The vendor's floor, a vLLM tree at the vendor's path, and a double of its library, under the base's own name."""
    container = output("buildah", "from", "--pull-never", debian)
    output("buildah", "copy", container, ROOT / ".venv-floor", "/opt/python")
    output("buildah", "copy", container, tree, f"{VENDOR_PACKAGES}/vllm")
    output("buildah", "copy", container, ROOT / "tests/support/ixformer_double", VENDOR_PACKAGES)
    with tempfile.TemporaryDirectory() as folder:  # the vendor's tree imports it, but no kernel runs
        output(ROOT / ".venv-floor/bin/python", "-m", "pip", "install", "--no-deps", "-t", folder, "triton==2.3.1")
        output("buildah", "copy", container, folder, VENDOR_PACKAGES)
    variables = ["PATH=/opt/python/bin:/usr/local/bin:/usr/bin:/bin", f"PYTHONPATH={VENDOR_PACKAGES}"]
    output("buildah", "config", *(f"--env={variable}" for variable in variables), container)
    script = (
        "python3 -m pip uninstall -qy vllm-graft llguidance platformdirs unearth && ln -s lib64 /usr/local/corex/lib"
    )
    output("buildah", "run", container, "--", "sh", "-c", script)
    output("buildah", "commit", "--rm", container, name)


def test_the_submission_on_a_stand_in_for_the_platform(debian, tmp_path, request):
    if not (tree := request.config.getoption("--vendor-tree")):
        tree = original_tree(tmp_path / "upstream")
        (tree / "_version.py").write_text('__version__ = "0.6.3+stand.in"\n__version_tuple__ = (0, 6, 3)\n')
    submission = tmp_path / "submission"
    assert main(["submit", str(submission)]) == 0
    stand_in(debian, tree, (submission / "Dockerfile").read_text().split()[1])
    built = output(*OWN_NETWORK, "buildah", "build", "--pull-never", "--tag=localhost/submitted", submission)
    assert f"{VENDOR_PACKAGES}/vllm is fully patched" in built

    platform, notes = yaml.safe_load((submission / "computility-run.yaml").read_bytes()), tmp_path / "notes"
    notes.mkdir()
    options = [f"--env={each['name']}={each['value']}" for each in platform["env"]]
    options += ["--env=VLLM_GRAFT_BI_V100=1", "--env=IXFORMER_NOTES=/notes", f"--volume={notes}:/notes"]
    with running("localhost/submitted", platform["command"], tmp_path / "log", *options) as beside:
        for note in notes.iterdir():  # those of the checks at start-up
            note.unlink()
        print(conformance(beside))
    assert "Device: Iluvatar BI-V100" in (tmp_path / "log").read_text()
    for op in ("linear", "silu_and_mul", "all_reduce"):
        assert len(list(notes.glob(f"* {op} ipc=1"))) == 4
