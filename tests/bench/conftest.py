import json
from types import SimpleNamespace

import pytest

from vllm_graft.bench import command
from vllm_graft.cli import main


@pytest.fixture
def bench(tmp_path, monkeypatch, capsys):
    """Runs the command in an empty folder. It plots only on request, since that takes a second."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("VLLM_API_KEY", raising=False)
    real_plot = command._plot

    def bench(*flags, out="run.json", plot=False):
        monkeypatch.setattr(command, "_plot", real_plot if plot else lambda *_: None)
        status = main(["bench", "--out", out, *map(str, flags)])
        printed, path = capsys.readouterr(), tmp_path / out
        record = json.loads(path.read_text()) if path.suffix == ".json" and path.exists() else {}
        return SimpleNamespace(status=status, out=printed.out, err=printed.err, **record)

    return bench
