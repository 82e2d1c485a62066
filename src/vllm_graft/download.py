"""Downloads a source release from the package index that pip is configured with."""

import ast
import io
import os
import ssl
import subprocess
import sys
from typing import Any

from tqdm import tqdm
from unearth import PackageFinder
from unearth.auth import MultiDomainBasicAuth
from unearth.fetchers import PyPIClient

from vllm_graft.errors import GraftError


def download_sdist(project: str, version: str) -> bytes:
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
    verify = _authorities(settings["cert"]) if settings.get("cert") else True
    client: Any = PyPIClient(trusted_hosts=trusted, verify=verify, proxy=settings.get("proxy"), timeout=60)
    # The release is unpacked, never installed, so the Python versions that it names do not count.
    finder = PackageFinder(
        client, index_urls=[main_index] if main_index else [], no_binary=[project], ignore_compatibility=True
    )
    for url in settings.get("extra-index-url", "").split():
        finder.add_index_url(url)
    client.auth = MultiDomainBasicAuth(prompting=False, index_urls=[source["url"] for source in finder.sources])
    if offline:
        finder.sources.clear()
    for url in settings.get("find-links", "").split():
        finder.add_find_links(url)
    return finder


def _authorities(cert: str) -> ssl.SSLContext:
    """pip's `cert` is a bundle of certificates or a folder of them."""
    path = os.path.expanduser(cert)
    try:
        if os.path.isdir(path):
            return ssl.create_default_context(capath=path)
        return ssl.create_default_context(cafile=path)
    except OSError as error:
        raise OSError(f"pip's cert {cert} holds no readable certificate ({error})") from error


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
