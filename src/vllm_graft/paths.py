"""Where the patches, the lock and the vendored trees live, in a checkout and in an installed wheel."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent
IN_CHECKOUT = not (_PACKAGE / "data").is_dir()
_DATA = _PACKAGE.parents[1] if IN_CHECKOUT else _PACKAGE / "data"

PATCHES = _DATA / "patches"
LOCK = _DATA / "vllm" / "lock.json"


def cache_folder() -> Path:
    from platformdirs import user_cache_path  # not at the top: patching needs only the standard library

    return user_cache_path("vllm-graft")


def vendored_trees() -> Path:
    return LOCK.parent if IN_CHECKOUT else cache_folder() / "vllm"
