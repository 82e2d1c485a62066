"""A new user's mistakes each get one message that says what to do, and no traceback."""

import json
import math
import socket
from pathlib import Path

import pytest
import torch

from tests.support import tiny
from tests.support.engine import start
from tests.support.exits import message
from tests.support.server import serve
from tests.support.trees import environment, original_tree, python
from vllm_graft.errors import GraftError
from vllm_graft.models.settings_files import reading

slow = pytest.mark.slow


@slow
@pytest.mark.parametrize(
    ("model", "advice"), [("/no/such/model", "there is no folder"), ("nobody/nothing", "cannot be downloaded")]
)
def test_no_such_model(model, advice):
    assert advice in message("serve", model)


@pytest.mark.parametrize(
    ("lacking", "advice"),
    [
        pytest.param("config.json", "has no config.json", marks=slow),
        pytest.param("*.safetensors", "is the download complete", marks=slow),
        ("tokenizer*", "tokenizer"),
    ],
)
def test_an_incomplete_folder(tmp_path, lacking, advice):
    for path in Path(tiny.altered("dense", tmp_path)).glob(lacking):
        path.unlink()
    assert advice in message("serve", str(tmp_path))


@pytest.mark.parametrize(
    ("name", "text", "advice"),
    [
        ("generation_config", '{"temperature": 0.6,}', "generation_config.json is not valid JSON"),
        pytest.param("generation_config", '{"temperature": "warm"}', "has a bad temperature", marks=slow),
        pytest.param("tokenizer_config", "", "tokenizer_config.json is not valid JSON", marks=slow),
        pytest.param("tokenizer_config", '{"model_max_length": "long"}', "check their values", marks=slow),
        pytest.param("config", "[]", "must hold a JSON object", marks=slow),
    ],
)
def test_a_broken_file_of_settings(tmp_path, name, text, advice):
    Path(tiny.altered("dense", tmp_path), f"{name}.json").write_text(text)
    assert advice in message("serve", str(tmp_path))


@pytest.mark.floor
@pytest.mark.parametrize(
    ("name", "file", "change", "advice"),
    [
        ("vision", "config", lambda stored: stored["text_config"].update(head_dim="wide"), "head_dim"),
        ("vision", "config", lambda stored: stored["text_config"].pop("hidden_size"), "hidden_size"),
        ("vision", "config", lambda stored: stored["text_config"].update(layer_types=["sliding"]), "layer_types"),
        ("vision", "config", lambda stored: stored.update(text_config="none"), "check their values"),
        ("vision", "preprocessor_config", lambda stored: stored.update(image_mean=[0.5]), "image_mean"),
        ("llama", "config", lambda stored: stored.update(hidden_size=[64]), "check their values"),
        ("embedder", "config", lambda stored: stored.update(hidden_size=[64]), "check their values"),
        ("vision", "config", lambda stored: stored["text_config"].update(num_key_value_heads=0), "num_key_value_heads"),
        ("vision", "config", lambda stored: stored["text_config"].update(rms_norm_eps=math.nan), "rms_norm_eps"),
        ("vision", "config", lambda stored: stored["vision_config"].update(patch_size=-16), "patch_size"),
        ("vision", "preprocessor_config", lambda stored: stored.update(image_mean=[0, math.nan, 0]), "image_mean"),
        ("vision", "preprocessor_config", lambda stored: stored.update(image_mean=math.inf), "image_mean"),
        ("vision", "preprocessor_config", lambda stored: stored.update(image_std=0), "image_std"),
    ],
)
def test_a_value_of_the_wrong_type_or_range(tmp_path, name, file, change, advice):
    path = Path(tiny.altered(name, tmp_path), f"{file}.json")
    change(stored := json.loads(path.read_text()))
    path.write_text(json.dumps(stored))
    with pytest.raises(GraftError, match=advice):
        start(str(tmp_path))


def test_a_loaders_own_cause_comes_before_any_guess(tmp_path):
    with pytest.raises(GraftError, match=r"ImportError: no sentencepiece.*If its JSON"), reading(str(tmp_path)):
        raise ImportError("no sentencepiece")


def test_a_full_device_is_not_blamed_on_the_files(tmp_path):
    with pytest.raises(torch.cuda.OutOfMemoryError), reading(str(tmp_path)):
        raise torch.cuda.OutOfMemoryError


def test_a_file_of_flags():
    assert "on the command line" in message("serve", "--config", "flags.yaml")


@slow
@pytest.mark.floor
@pytest.mark.parametrize("name", ["vision", "llama"])
def test_files_as_windows_saves_them(tmp_path, name):
    def answer():
        with serve(tmp_path) as server:
            body = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 12}
            return server.post("/v1/chat/completions", body).json()["choices"]

    Path(tiny.altered(name, tmp_path), "generation_config.json").write_text('{\n"do_sample": true, "top_k": 1\n}\n')
    clean = answer()
    for path in [*tmp_path.glob("*config.json"), tmp_path / "chat_template.jinja"]:
        path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert answer() == clean


@slow
@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        ("-tp 3", "divisible by tensor parallel size (3)"),
        ("-tp 0", "must be 1 or more"),
        ("--chat-template /no/file", "doesn't exist"),
        ("--num-gpu-blocks-override 2 -tp 2", "fewer than --max-model-len"),
    ],
)
def test_a_wrong_flag(flags, advice):
    assert advice in message("serve", tiny.checkpoint("dense"), *flags.split())


@slow
def test_too_little_memory():
    assert "out of memory" in message("serve", tiny.checkpoint("dense"), VLLM_CPU_KVCACHE_SPACE="900000")


@slow
def test_a_clean_up_that_hangs_does_not_keep_a_failed_start_alive(tmp_path):
    hang = "import atexit, sys, time; atexit.register(time.sleep, 300 * ('--multiprocessing-fork' in sys.orig_argv))"
    (tmp_path / "sitecustomize.py").write_text(hang)  # in the engine's process
    variables = {"VLLM_CPU_KVCACHE_SPACE": "900000", "PYTHONPATH": f"{tmp_path}:{environment()['PYTHONPATH']}"}
    assert "out of memory" in message("serve", tiny.checkpoint("dense"), **variables)


@slow
def test_a_port_in_use():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        assert "another --host or --port" in message("serve", tiny.checkpoint("dense"), "--port", port, before=[])


def test_a_read_only_tree(tmp_path):
    tree = original_tree(tmp_path)
    read_only = [
        "unshare",
        "--map-root-user",
        "--mount",
        "sh",
        "-c",
        'mount -o bind,ro "$0" "$0" && exec "$@"',
        tmp_path,
    ]
    assert "writable" in message("patch", "--tree", str(tree), before=read_only)


def test_help_imports_nothing_heavy():
    code = "import atexit, sys; from vllm_graft.cli import main\n"
    code += "atexit.register(lambda: print({'torch', 'vllm', 'numpy', 'openai'} & set(sys.modules))); main(['--help'])"
    assert python(code).stdout.endswith("set()\n")


@slow
def test_start_up_logs_little():
    with serve(tiny.checkpoint("vision")) as server:
        lines = [line for line in server.log.splitlines() if line and not ("/health" in line or "Loading" in line)]
    assert [line.partition("] ")[2].split()[0] for line in lines] == ["Device:", "Cache:", "Drafts:", "Serving"]
