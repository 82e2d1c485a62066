import functools
import hashlib
import http.server
import io
import json
import os
import ssl
import tarfile
import threading

import pytest
import trustme

from vllm_graft import vendoring
from vllm_graft.errors import GraftError


@pytest.fixture
def sdist(tmp_path, monkeypatch):
    """A release of our own making, in a folder laid out as a package index, and pinned in place of the real one."""
    path = tmp_path / "index/simple/vllm/vllm-0.6.3.tar.gz"
    path.parent.mkdir(parents=True)
    with tarfile.open(path, "w:gz") as tar:
        for name, data in {"vllm/x.py": os.urandom(5000), "PKG-INFO": b"", "setup.py": b"raise SystemExit"}.items():
            member = tarfile.TarInfo(f"vllm-0.6.3/{name}")
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
    pin = {"project": "vllm", "sha256": hashlib.sha256(path.read_bytes()).hexdigest()}
    monkeypatch.setattr(vendoring, "LOCK", tmp_path / "lock.json")
    vendoring.LOCK.write_text(json.dumps({"0.6.3": pin}))
    return path


@pytest.fixture
def index(sdist, tmp_path, monkeypatch, request):
    """Serves that folder, and names it in pip's configuration file. Over HTTPS its authority is `ca.pem`."""
    scheme = getattr(request, "param", "http")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "index")
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        if scheme == "https":
            authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            authority.cert_pem.write_to_path(tmp_path / "ca.pem")
            authority.issue_cert("127.0.0.1").configure_cert(tls)
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        for name in [name for name in os.environ if name.startswith("PIP_")]:
            monkeypatch.delenv(name)
        settings = f"[global]\nindex-url = {scheme}://127.0.0.1:{server.server_port}/simple\nextra-index-url =\n"
        (tmp_path / "pip.conf").write_text(settings)
        monkeypatch.setenv("PIP_CONFIG_FILE", str(tmp_path / "pip.conf"))
        yield
        server.shutdown()


def test_it_comes_from_the_configured_index_with_progress(index, tmp_path, capsys):
    tree = vendoring.vendor("0.6.3", tmp_path / "trees")
    assert sorted(path.name for path in (tmp_path / "trees").rglob("*")) == ["0.6.3", "PKG-INFO", "vllm", "x.py"]
    assert tree == tmp_path / "trees/0.6.3/vllm"
    assert "100%" in capsys.readouterr().err


def test_a_release_for_another_python_is_still_unpacked(index, sdist, tmp_path):
    sdist.with_name("index.html").write_text(f'<a href="{sdist.name}" data-requires-python="&lt;3.9">{sdist.name}</a>')
    assert (vendoring.vendor("0.6.3", tmp_path / "trees") / "x.py").exists()


@pytest.mark.parametrize("index", ["https"], indirect=True)
@pytest.mark.filterwarnings("error::DeprecationWarning")
def test_a_private_authority_is_trusted_once_pip_names_it(index, tmp_path, monkeypatch):
    with pytest.raises(GraftError, match="CERTIFICATE_VERIFY_FAILED"):
        vendoring.vendor("0.6.3", tmp_path / "trees")
    monkeypatch.setenv("PIP_CERT", str(tmp_path / "absent.pem"))
    with pytest.raises(GraftError, match=r"absent\.pem"):
        vendoring.vendor("0.6.3", tmp_path / "trees")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("PIP_CERT", "~/ca.pem")
    assert (vendoring.vendor("0.6.3", tmp_path / "trees") / "x.py").exists()


def test_a_local_file_needs_no_index_and_the_next_start_needs_neither(sdist, tmp_path, monkeypatch):
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    tree = vendoring.vendor("0.6.3", tmp_path / "trees", sdist)
    sdist.unlink()
    assert vendoring.vendor("0.6.3", tmp_path / "trees") == tree


@pytest.mark.parametrize(
    ("damage", "message"),
    [(lambda path: path.write_bytes(path.read_bytes()[:999]), "its SHA-256 is"), (os.unlink, "pass --sdist")],
)
def test_a_broken_download_leaves_nothing(index, sdist, tmp_path, damage, message):
    damage(sdist)
    with pytest.raises(GraftError, match=message):
        vendoring.vendor("0.6.3", tmp_path / "trees")
    assert not list(tmp_path.glob("trees/*"))
