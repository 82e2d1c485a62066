import functools
import http.client
import http.server
import io
import stat
import threading
from pathlib import Path

import PIL.Image
import psutil
import pytest
import requests

from tests.support import oracle, talker, tiny
from tests.support.server import serve
from tests.support.talker import image_part, painted, user
from vllm_graft.api.media import open_image
from vllm_graft.models.images import upright_rgb

KEY = "a-key-for-this-test"
WITH_KEY = {"Authorization": f"Bearer {KEY}"}
shared = pytest.mark.xdist_group("safety")


@pytest.fixture(scope="module")
def server():
    with serve(talker.checkpoint(), "--api-key", KEY, "-tp", 2, "--max-model-len", 512) as server:
        yield server


@shared
@pytest.mark.parametrize(
    "path", ["/v1/models", "/v1/completions", "/tokenize", "/metrics", "/version", "/docs", "/health/x"]
)
def test_all_but_health_needs_the_key(server, path):
    assert requests.get(f"{server.url}/health").status_code == 200
    for headers in ({}, {"Authorization": "Bearer wröng"}, {"Host": "a/health?"}):
        reply = requests.get(server.url + path, headers=headers)
        assert (reply.status_code, reply.json()["error"]["code"]) == (401, "invalid_api_key")
    assert requests.get(server.url + path, headers=WITH_KEY).status_code != 401


@shared
def test_the_log_has_neither_key_nor_prompt(server):
    assert server.client(KEY).chat.completions.create(model="llm", messages=[user("my diary")], max_tokens=2).choices
    assert server.post("/v1/completions", {"prompt": ["my diary", 1.5]}, headers=WITH_KEY).status_code == 400
    assert "prompt tokens" in server.log
    assert KEY not in server.log and "my diary" not in server.log


@shared
def test_every_process_listens_on_loopback_or_in_a_private_folder(server):
    parent = psutil.Process(server.process.pid)
    family = [parent, *parent.children(recursive=True)]
    listening = [
        each.laddr for process in family for each in process.net_connections("inet") if each.status == "LISTEN"
    ]
    assert {address.ip for address in listening} == {"127.0.0.1"}
    paths = [Path(each.laddr) for process in family for each in process.net_connections("unix") if each.laddr]
    assert {stat.S_IMODE(path.parent.stat().st_mode) for path in paths} == {0o700}


@shared
def test_no_other_origin_may_read_replies(server):
    reply = requests.get(f"{server.url}/v1/models", headers=WITH_KEY | {"Origin": "http://localhost:1"})
    assert (reply.status_code, reply.headers.get("access-control-allow-origin")) == (200, None)


@shared
def test_headers_and_bodies_have_limits(server):
    assert requests.get(f"{server.url}/health", headers={"X-Long": "a" * 70_000}).status_code in (400, 431)
    connection = http.client.HTTPConnection("127.0.0.1", server.port)
    connection.request("POST", "/v1/completions", headers=WITH_KEY | {"Content-Length": str(1 << 30)})
    assert connection.getresponse().status == 413
    assert server.post("/v1/completions", b"[" * 100_000, headers=WITH_KEY).status_code == 400


@pytest.fixture
def site(tmp_path):
    """Serves red.png, and redirects `/moved` to it. Notes each path asked for."""
    painted("red").save(tmp_path / "red.png")
    (tmp_path / "moved").mkdir()
    asked = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            asked.append(self.path)

    with http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path)) as site:
        threading.Thread(target=site.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{site.server_port}", asked
        site.shutdown()


@shared
def test_by_default_no_image_is_fetched(server, site):
    message = user([{"type": "image_url", "image_url": {"url": f"{site[0]}/red.png"}}])
    for path in ("/v1/chat/completions", "/tokenize"):
        assert "--allowed-media-domains" in server.post(path, {"messages": [message]}, headers=WITH_KEY).text
    assert not site[1]


def test_only_listed_hosts_are_fetched_from_and_no_redirect_is_followed(site):
    url, asked = site
    assert open_image(f"{url}/red.png", ["127.0.0.1"]).size == (64, 64)
    with pytest.raises(ValueError, match="status 301"):
        open_image(f"{url}/moved", ["127.0.0.1"])
    with pytest.raises(ValueError, match="--allowed-media-domains"):
        open_image(url.replace("//", "//localhost@") + "/red.png", ["localhost"])
    assert asked == ["/red.png", "/moved"]


def test_an_image_of_too_many_pixels_is_refused_before_it_is_decoded():
    with pytest.raises(ValueError, match="more than 67108864 pixels"):
        open_image(image_part(PIL.Image.new("1", (9000, 9000)))["image_url"]["url"], [])


@pytest.mark.parametrize(("mode", "saving"), [("RGBA", {}), ("LA", {}), ("P", {"transparency": 0})])
def test_transparency_becomes_white(mode, saving):
    PIL.Image.new(mode, (2, 2)).save(file := io.BytesIO(), "PNG", **saving)
    assert upright_rgb(PIL.Image.open(file)).getpixel((0, 0)) == (255, 255, 255)


@pytest.mark.slow
def test_embeddings_and_a_named_host():
    folder, prompt = tiny.checkpoint("embedder"), tiny.words(20, 0)
    with serve(folder, "--host", "0.0.0.0", "--max-model-len", 512) as server:
        listening = psutil.Process(server.process.pid).net_connections("inet")
        assert ("0.0.0.0", server.port) in [each.laddr for each in listening]
        assert server.post("/v1/embeddings", {"input": [900_000]}).status_code == 400
        assert server.post("/v1/completions", {"prompt": "a"}).status_code == 400
        found = server.client().embeddings.create(model="llm", input=[prompt, [1]]).data[0].embedding
    assert found == pytest.approx(oracle.embedding(folder, prompt), abs=1e-4)
