"""Keeps what clients sent out of the log."""

from vllm_graft.ascend.switch import with_runner_v2


@with_runner_v2
def omit_step(_original: object, *_: object) -> None:
    """The error itself is logged further up, with its traceback."""
