"""A card of 4 GiB on which everything happens at once."""

import contextlib
import itertools
import types

from torch_npu.npu import memory
from torch_npu.npu.streams import Event, Stream

__all__ = ["Event", "Stream", "memory"]

_TOTAL = 4 << 30
_used = itertools.count(1 << 20)  # the worker wants to see less free memory after it has loaded the model
NPUGraph = ExternalEvent = object  # the plugin's annotations name them
config = types.SimpleNamespace()


def current_stream(device=None):
    return Stream()


def default_stream(device=None):
    return Stream()


def stream(stream):
    assert isinstance(stream, Stream)
    return contextlib.nullcontext()


def mem_get_info(device=None):
    return _TOTAL - next(_used), _TOTAL


def memory_stats(device=None):
    return {"allocated_bytes.all.peak": 0, "allocated_bytes.all.current": 0}


def max_memory_allocated(device=None):
    return 0


def is_available():
    """Or other libraries would look for more of torch-npu than the plugin does."""
    return False


def current_device():
    return "cpu"


def get_soc_version():
    return 220


def _nothing(device=None):
    pass


set_device = synchronize = empty_cache = reset_peak_memory_stats = _nothing
