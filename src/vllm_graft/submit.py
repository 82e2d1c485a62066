"""Writes a folder that the ModelHub platform can build without a network. The same release gives the same bytes."""

import ast
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from vllm_graft.errors import GraftError
from vllm_graft.paths import DATA, PACKAGE

FOLDER = "vllm-graft"
_MOST_BYTES = 16 << 20
_PLATFORM = ["--python-version", "3.10", "--platform", "manylinux_2_31_x86_64", "--only-binary", ":all:"]


def submit(target: Path, force: bool) -> int:
    """Returns the size in bytes. Whatever else is in `target`, such as a git repository, stays."""
    ours = [target / name for name in ("Dockerfile", "computility-run.yaml", FOLDER)]
    if (present := [path.name for path in ours if path.exists()]) and not force:
        raise GraftError(f"{target} already has {', '.join(present)}; --force replaces them")
    files = _sources() | _wheels()
    if problems := problems_of(files):
        raise GraftError("the platform's build would fail: " + "; ".join(problems))
    if (target / FOLDER).exists():
        shutil.rmtree(target / FOLDER)
    for name, data in files.items():
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        (target / name).write_bytes(data)
    return sum(map(len, files.values()))


def platform_dockerfile(ours: str) -> str:
    """Only the instructions that are known to build there."""
    (base,), (run,) = re.findall(r"^ARG BASE=(.+)", ours, re.M), re.findall(r"^RUN .+", ours, re.M)
    (destination,) = re.findall(r"^COPY \. (.+)", ours, re.M)
    return f"FROM {base}\nCOPY {FOLDER} {destination}\n{run}\n"


def problems_of(files: dict[str, bytes]) -> list[str]:
    """The known and suspected causes of failed builds. Plain bytes under plain names rule out links and modes."""
    problems = [
        f"{name} has CRLF line ends" for name, data in files.items() if b"\r" in data and not name.endswith(".whl")
    ]
    instructions = [line.split()[0] for line in files["Dockerfile"].decode().splitlines()]
    if instructions != ["FROM", "COPY", "RUN"] or b"$" in files["Dockerfile"]:
        problems.append("the Dockerfile is more than a literal FROM, a COPY and a RUN")
    if sum(map(len, files.values())) > _MOST_BYTES:
        problems.append(f"it is larger than {_MOST_BYTES >> 20} MiB")
    for name in (name for name in files if name.endswith(".py")):
        try:
            ast.parse(files[name], feature_version=(3, 10))
        except SyntaxError:
            problems.append(f"{name} is not Python 3.10")
    return problems


def _sources() -> dict[str, bytes]:
    code = [path for path in PACKAGE.rglob("*.py") if path.relative_to(PACKAGE).parts[0] != "data"]
    data = [
        *DATA.glob("patches/*/*.py"),
        *(DATA / name for name in ("LICENSE", "deploy/install.sh", "deploy/wheels.txt")),
    ]
    paths = {f"{FOLDER}/src/vllm_graft/{path.relative_to(PACKAGE)}": path for path in code}
    paths |= {f"{FOLDER}/{path.relative_to(DATA)}": path for path in data}
    paths["computility-run.yaml"] = DATA / "deploy/computility-run.yaml"
    texts = {name: path.read_text(encoding="utf-8-sig") for name, path in paths.items()}  # which also drops CRs
    texts["Dockerfile"] = platform_dockerfile((DATA / "Dockerfile").read_text(encoding="utf-8-sig"))
    texts[f"{FOLDER}/.gitattributes"] = "* -text\n"  # so that git puts none back
    texts[f"{FOLDER}/.gitignore"] = "!*\n"  # Python projects often ignore wheels
    return {name: text.encode() for name, text in texts.items()}


def _wheels() -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "pip", "download", "--no-deps", "--require-hashes", *_PLATFORM, "-d", folder]
        result = subprocess.run([*command, "--requirement", DATA / "deploy/wheels.txt"], capture_output=True, text=True)
        if result.returncode:
            raise GraftError(f"pip could not download the wheels: {result.stderr.strip()[-500:]}")
        return {f"{FOLDER}/wheels/{path.name}": path.read_bytes() for path in Path(folder).iterdir()}
