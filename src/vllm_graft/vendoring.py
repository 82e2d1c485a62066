"""Gets a pinned source release of vLLM or its plugin, checks it and unpacks it, without building anything."""

import hashlib
import io
import json
import tarfile
import tempfile
from pathlib import Path, PurePosixPath

from vllm_graft.errors import GraftError
from vllm_graft.patching.tree import patch
from vllm_graft.paths import LOCK, vendored_trees

VLLM_VERSION = "0.6.3"


def patched_tree(sdist: Path | None = None) -> Path:
    """The pinned vLLM's package folder, vendored and patched if it was not."""
    tree = vendor(VLLM_VERSION, vendored_trees(), sdist)
    patch(tree)
    return tree


def vendor(version: str, trees: Path, sdist: Path | None = None) -> Path:
    """Returns `trees/<version>/<package>`, which appears whole or not at all."""
    pin = json.loads(LOCK.read_bytes())[version]
    project, home = pin["project"], trees / version
    package = project.replace("-", "_")
    if not home.exists():
        from vllm_graft.download import download_sdist  # slow to import, and more than the standard library

        archive = sdist.read_bytes() if sdist else download_sdist(project, version)
        if (found := hashlib.sha256(archive).hexdigest()) != pin["sha256"]:
            raise GraftError(
                f"{sdist or 'the download'} is not {project} {version}: its SHA-256 is {found}, not {pin['sha256']}"
            )
        trees.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=trees) as scratch:
            _unpack(archive, package, Path(scratch) / version)
            try:
                (Path(scratch) / version).rename(home)
            except OSError:
                if not home.exists():  # if it does, another run got there first
                    raise
    return home / package


def _unpack(archive: bytes, package: str, folder: Path) -> None:
    """The hash has vouched for the archive, so its paths are safe."""
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        for member in tar:
            parts = PurePosixPath(member.name).parts[1:]
            if member.isfile() and parts[0] in (package, "PKG-INFO", "LICENSE") and (file := tar.extractfile(member)):
                path = folder.joinpath(*parts)
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(file.read())
