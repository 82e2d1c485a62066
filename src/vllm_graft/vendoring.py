"""Gets a pinned vLLM source release, checks it and unpacks it, without building anything."""

import ast
import hashlib
import io
import json
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path, PurePosixPath

from tqdm import tqdm
from unearth import PackageFinder
from unearth.auth import MultiDomainBasicAuth
from unearth.fetchers import PyPIClient

from vllm_graft.errors import GraftError
from vllm_graft.paths import LOCK


def vendor(version: str, trees: Path, sdist: Path | None = None) -> Path:
    """Returns `trees/<version>/<package>`, which appears whole or not at all."""
    pin = json.loads(LOCK.read_bytes())[version]
    project, home = pin["project"], trees / version
    if not home.exists():
        archive = sdist.read_bytes() if sdist else _download(project, version)
        if (found := hashlib.sha256(archive).hexdigest()) != pin["sha256"]:
            raise GraftError(
                f"{sdist or 'the download'} is not {project} {version}: its SHA-256 is {found}, not {pin['sha256']}"
            )
        trees.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=trees) as scratch:
            _unpack(archive, project, Path(scratch) / version)
            try:
                (Path(scratch) / version).rename(home)
            except OSError:
                if not home.exists():  # if it does, another run got there first
                    raise
    return home / project


def _unpack(archive: bytes, package: str, folder: Path) -> None:
    """The hash has vouched for the archive, so its paths are safe."""
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        for member in tar:
            parts = PurePosixPath(member.name).parts[1:]
            if member.isfile() and parts[0] in (package, "PKG-INFO", "LICENSE") and (file := tar.extractfile(member)):
                path = folder.joinpath(*parts)
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(file.read())


def _download(project: str, version: str) -> bytes:
    try:
        finder = _finder(project)
        package = finder.find_best_match(f"{project}=={version}").best
        if package is None:
            raise LookupError("no configured index offers its source release")
        archive = io.BytesIO()
        with finder.session.get_stream(package.link.normalized) as response:
            response.raise_for_status()
            size = int(response.headers.get("Content-Length", 0)) or None
            with tqdm(desc=package.link.filename, total=size, unit="B", unit_scale=True) as progress:
                for chunk in response.iter_bytes():
                    progress.update(archive.write(chunk))
    except Exception as error:  # the type depends on which HTTP library unearth uses
        raise GraftError(
            f"cannot download {project} {version}: {error}. "
            f"Check pip's index settings, or pass --sdist {project}-{version}.tar.gz"
        ) from error
    return archive.getvalue()


def _finder(project: str) -> PackageFinder:
    settings = _pip_settings()
    main_index = settings.get("index-url") or os.environ.get("UV_DEFAULT_INDEX")
    offline = settings.get("no-index", "0").lower() in ("1", "true", "yes", "on")
    trusted = settings.get("trusted-host", "").split()
    client = PyPIClient(
        trusted_hosts=trusted, verify=settings.get("cert", True), proxy=settings.get("proxy"), timeout=60
    )
    finder = PackageFinder(client, index_urls=[main_index] if main_index else [], no_binary=[project])
    for url in settings.get("extra-index-url", "").split():
        finder.add_index_url(url)
    client.auth = MultiDomainBasicAuth(prompting=False, index_urls=[source["url"] for source in finder.sources])
    if offline:
        finder.sources.clear()
    for url in settings.get("find-links", "").split():
        finder.add_find_links(url)
    return finder


def _pip_settings() -> dict[str, str]:
    """What `pip install` would use. In an environment without pip, only its variables count."""
    listing = subprocess.run([sys.executable, "-m", "pip", "config", "list"], capture_output=True, text=True).stdout
    stored = dict(line.split("=", 1) for line in listing.splitlines())
    settings = {
        key.removeprefix(section): ast.literal_eval(value)
        for section in ("global.", "install.")
        for key, value in stored.items()
        if key.startswith(section)
    }
    variables = {k[4:].lower().replace("_", "-"): v for k, v in os.environ.items() if k.startswith("PIP_")}
    return settings | variables
