"""Runs a server in a child process."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from dataclasses import dataclass
from pathlib import Path

import openai
import psutil
import requests

MODULE = [sys.executable, "-m", "vllm.entrypoints.openai.api_server", "--model"]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@dataclass
class Server:
    process: subprocess.Popen
    port: int
    log_file: Path

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    @property
    def log(self):
        return self.log_file.read_text()

    @property
    def cache(self):
        return next(line.partition("Cache: ")[2] for line in self.log.splitlines() if "Cache: " in line)

    def footprint(self):
        """`MiB` is all that is resident. `mapped MiB` is the part that is files, such as libraries, or shared."""
        processes = [root := psutil.Process(self.process.pid), *root.children(recursive=True)]
        each = [
            ((m := one.memory_info()).rss >> 20, m.shared >> 20, one.num_fds(), one.num_threads()) for one in processes
        ]
        return dict(zip(("MiB", "mapped MiB", "files", "threads"), map(sum, zip(*each))))

    def client(self, api_key="none"):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=api_key, max_retries=0, timeout=300)

    def post(self, path, body, **options):
        data = body if isinstance(body, bytes) else json.dumps(body)
        return requests.post(self.url + path, data, **{"timeout": 300} | options)

    def unread(self, path, body):
        """Sends a request and returns its socket. Closing that is a client's going away."""
        data, connection = json.dumps(body).encode(), socket.create_connection(("127.0.0.1", self.port))
        connection.sendall(f"POST {path} HTTP/1.1\r\nHost: a\r\nContent-Length: {len(data)}\r\n\r\n".encode() + data)
        return connection

    def metric(self, name):
        lines = requests.get(f"{self.url}/metrics", timeout=30).text.splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(f"vllm:{name}{{"))

    def wait_for(self, name, value):
        deadline = time.monotonic() + 60
        while self.metric(name) != value:
            assert time.monotonic() < deadline, f"{name} stays at {self.metric(name)}"
            time.sleep(0.05)

    def assert_idle(self):
        """The usage is that of the KV blocks or of the state slots, whichever is higher."""
        for name in ("num_requests_running", "num_requests_waiting", "gpu_cache_usage_perc"):
            self.wait_for(name, 0)

    def wait_until_ready(self, seconds=400):
        deadline = time.monotonic() + seconds
        while self.process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError), urllib.request.urlopen(f"{self.url}/health", timeout=5):
                return
            time.sleep(0.2)
        raise AssertionError(f"the server did not start:\n{self.log[-6000:]}")


@contextlib.contextmanager
def serve(*arguments, command=MODULE, env=None, cwd=None):
    """The model is served as `llm`."""
    port = free_port()
    flags = [*map(str, arguments), "--port", str(port), "--served-model-name", "llm"]
    with tempfile.NamedTemporaryFile() as log:
        options = {"stdout": log, "stderr": log, "env": env, "cwd": cwd, "start_new_session": True}
        server = Server(subprocess.Popen([*map(str, command), *flags], **options), port, Path(log.name))
        try:
            server.wait_until_ready()
            yield server
        except BaseException:
            print(server.log[-6000:])
            raise
        finally:
            stop(server.process)


def stop(process):
    """Ends a process that leads a session, and then whatever it left."""
    process.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(20)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


def assert_answers(server):
    """For SmolLM2."""
    question = {"model": "llm", "messages": [{"role": "user", "content": "What is the capital of France?"}]}
    create = server.client().chat.completions.create
    whole = create(**question, temperature=0, max_tokens=10).choices[0].message.content
    chunks = create(**question, temperature=0, max_tokens=10, stream=True)
    assert "Paris" in whole
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == whole


def reference_flags():
    """The ModelHub platform's command, after the model."""
    flags = """
        --max-model-len 100000 --gpu-memory-utilization 0.9 --trust-remote-code -tp 4 --max-num-seqs 1
        --disable-log-requests --disable-frontend-multiprocessing --max-num-batched-tokens 8192 --enable-chunked-prefill
        --max-seq-len-to-capture 32768 --enable-auto-tool-choice --tool-call-parser qwen3_coder --reasoning-parser qwen3
        --enable-prefix-caching"""
    return flags.split()
