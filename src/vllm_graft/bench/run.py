"""One run's record, and its JSON file."""

import dataclasses
import functools
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vllm_graft.bench.client import Measurement
from vllm_graft.bench.score import summarise
from vllm_graft.errors import GraftError


@dataclass
class Run:
    path: Path
    server: dict[str, str]
    workload: dict[str, Any]  # equal in two runs that sent the same requests
    results: list[Measurement]

    @functools.cached_property
    def summary(self) -> dict[str, Any]:
        return summarise(self.results)

    def save(self) -> None:
        record = {"server": self.server, "workload": self.workload, "summary": self.summary}
        self.path.write_text(json.dumps(record | {"requests": list(map(dataclasses.asdict, self.results))}, indent=1))

    @classmethod
    def load(cls, path: Path) -> "Run":
        try:
            record = json.loads(path.read_bytes())
            run = cls(path, record["server"], record["workload"], [Measurement(**each) for each in record["requests"]])
            summarise(run.results)
        except (ArithmeticError, KeyError, TypeError, ValueError):
            raise GraftError(f"{path} is not a result of `vllm-graft bench`") from None
        return run
