"""Sends the platform's workload to one rank's stand-in, and watches its memory. Further flags go to the client."""

import collections
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from benchmarks.stand_in import one_rank
from benchmarks.timing import arguments, save

_SAMPLE_S = 15


def replay(server, flags):
    """Returns the figures and the client's exit status."""
    memory = collections.defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "vllm_graft", "bench", "--url", server.url, "--out", f"{folder}/run.json"]
        client = subprocess.Popen([*command, *flags])
        while client.returncode is None:
            sample = server.footprint() | {"free MiB on the device": torch.cuda.mem_get_info()[0] >> 20}
            for name, figure in sample.items():
                memory[name].append(figure)
            try:
                client.wait(_SAMPLE_S)
            except subprocess.TimeoutExpired:
                continue
            except KeyboardInterrupt:  # the client got it too, and keeps what it has measured
                client.wait()
        run = json.loads(Path(folder, "run.json").read_text())
    found = {"cache": server.cache, "retried steps": server.log.count("A step failed (")}
    found |= {name: run[name] for name in ("workload", "summary")}
    return found | {f"every {_SAMPLE_S} s": memory, "at the end": server.footprint()}, client.returncode


def main():
    args, flags = arguments(__doc__, "replay.json").parse_known_args()
    with one_rank() as server:
        found, status = replay(server, flags)
    save(args.output, found)
    sys.exit(status)


if __name__ == "__main__":
    main()
