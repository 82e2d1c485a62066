import json
import shutil

import pytest
import yaml

from tests.support.server import reference_flags
from tests.support.trees import ROOT, contents
from vllm_graft import submit
from vllm_graft.cli import main


@pytest.fixture(scope="module")
def submission(tmp_path_factory):
    folder = tmp_path_factory.mktemp("submission")
    assert main(["submit", str(folder)]) == 0
    return folder


def test_the_platforms_command_is_the_reference_command_with_four_changes():
    from vllm.entrypoints.openai.cli_args import make_arg_parser, validate_parsed_serve_args
    from vllm.utils import FlexibleArgumentParser

    stored = yaml.safe_load((ROOT / "deploy/computility-run.yaml").read_bytes())
    parser = make_arg_parser(FlexibleArgumentParser())
    assert (set(stored), stored["concurrency"]) == ({"concurrency", "command", "env"}, 1)
    assert stored["command"][:3] == ["python3", "-m", "vllm.entrypoints.openai.api_server"]
    validate_parsed_serve_args(ours := parser.parse_args(stored["command"][3:]))
    reference = parser.parse_args(["--model", "/model", "--served-model-name", "llm", *reference_flags()])
    changes = {
        "gpu_memory_utilization": 0.95,
        "max_num_batched_tokens": 16384,
        "max_model_len": 262144,
        "host": "0.0.0.0",
    }
    assert vars(ours) == vars(reference) | changes


def test_what_it_holds(submission):
    assert sorted(path.name for path in submission.iterdir()) == ["Dockerfile", "computility-run.yaml", "vllm-graft"]
    first, copy, run = (submission / "Dockerfile").read_text().splitlines()
    assert (first[:19], copy) == ("FROM harbor.4pd.io/", "COPY vllm-graft /opt/vllm-graft")
    assert run.endswith("vllm-graft check")
    assert len(list(submission.glob("vllm-graft/wheels/*.whl"))) == 2
    assert sum(map(len, contents(submission).values())) < 5_000_000


def test_the_same_bytes_come_from_a_checkout_with_crlf(submission, tmp_path, monkeypatch):
    for name in ("Dockerfile", "LICENSE", "deploy", "patches"):
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, tmp_path / name)
    for name, data in contents(tmp_path).items():
        (tmp_path / name).write_bytes(data.replace(b"\n", b"\r\n"))
    monkeypatch.setattr(submit, "DATA", tmp_path)
    submit.submit(tmp_path / "out", force=False)
    assert contents(tmp_path / "out") == contents(submission)


def test_an_earlier_submission_is_replaced_only_when_asked(tmp_path, capsys):
    for name in ("computility-run.yaml", "notes.txt"):
        (tmp_path / name).write_text("mine")
    assert main(["submit", str(tmp_path)]) == 1
    assert "--force" in capsys.readouterr().err
    assert main(["submit", str(tmp_path), "--force"]) == 0
    assert [data for data in contents(tmp_path).values() if data == b"mine"] == [b"mine"]


@pytest.mark.parametrize(
    ("files", "problem"),
    [
        ({"install.sh": b"true\r\n"}, "install.sh has CRLF"),
        ({"Dockerfile": b"FROM a\nENV b=c\nCOPY d e\nRUN f\n"}, "literal FROM"),
        ({"Dockerfile": b"FROM $BASE\nCOPY d e\nRUN f\n"}, "literal FROM"),
        ({"big.whl": bytes(17 << 20)}, "larger than 16 MiB"),
        ({"new.py": b"try: pass\nexcept* ValueError: pass\n"}, "new.py is not Python 3.10"),
    ],
    ids=lambda value: json.dumps(list(value)) if isinstance(value, dict) else "",
)
def test_the_known_causes_of_failed_builds_are_found(files, problem):
    (found,) = submit.problems_of({"Dockerfile": b"FROM a\nCOPY b c\nRUN d\n"} | files)
    assert problem in found
