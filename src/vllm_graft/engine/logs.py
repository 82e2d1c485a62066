"""Keeps the log to what users can act on. VLLM_LOGGING_LEVEL=DEBUG shows all of it, and every traceback."""

import contextlib
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator

import torch

from vllm_graft.errors import GraftError

_SUPERSEDED = {  # files of vLLM whose information is about parts that ours replace, or repeats ours
    "api_server",
    "chat_utils",
    "config",
    "custom_cache_manager",
    "distributed_gpu_executor",
    "gpu_executor",
    "importing",
    "llm_engine",
    "multiproc_worker_utils",
    "shm_broadcast",
}
_MEMORY_ADVICE = "out of memory: free the device, raise -tp, or lower --max-model-len or --swap-space. "
_IRRELEVANT = ("Failed to import from vllm._C", "embedding_mode is False", "Prefix cache hit", "`torch_dtype` is dep")
_MISTAKES = GraftError, ValueError, OSError, MemoryError, torch.cuda.OutOfMemoryError
_EXIT_S = 10  # then a signal ends the process: on a full GPU, the libraries' own clean-up can hang
explained = threading.Event()  # this process has said why it ends


def _debugging() -> bool:
    return os.environ.get("VLLM_LOGGING_LEVEL") == "DEBUG"


def configure(original: Callable[[], None]) -> None:
    original()
    if not _debugging():
        for source in [*logging.getLogger("vllm").handlers, logging.getLogger("transformers.configuration_utils")]:
            source.addFilter(_matters)


def _matters(record: logging.LogRecord) -> bool:
    text, values = str(record.msg), record.args if isinstance(record.args, tuple) else ()
    if text.startswith("Avg prompt throughput"):
        return any(values)  # not while idle
    if text.startswith("Exception in worker"):  # rank 0 reports it
        return not any(isinstance(value, GraftError) for value in values)
    return not (text.startswith(_IRRELEVANT) or (record.levelno <= logging.INFO and record.module in _SUPERSEDED))


@contextlib.contextmanager
def plain_errors() -> Iterator[None]:
    """Ends the process with one message if what went wrong is the user's to put right."""
    try:
        yield
    except Exception as error:
        signal.alarm(_EXIT_S)
        if _debugging() or not isinstance(error, _MISTAKES):
            raise
        advice = "" if isinstance(error, GraftError | ValueError | OSError) else _MEMORY_ADVICE
        # Now, not at exit: Python ends the other ranks first, and their death ends this process.
        print(f"vllm-graft: {advice}{error}", file=sys.stderr, flush=True)
        explained.set()
        raise SystemExit(1) from None


def plainly(original: Callable[..., None], *args: object) -> None:
    with plain_errors():
        original(*args)
