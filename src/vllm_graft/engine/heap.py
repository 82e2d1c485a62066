"""Keeps Python's collector short in a server's processes."""

import atexit
import gc


def freeze_imports() -> None:
    """Or each full collection walks all that was imported, for a tenth of a second."""
    gc.freeze()
    atexit.register(gc.unfreeze)  # or Triton reports its objects as leaked
