"""Where the patches, the lock and the vendored trees live, in a checkout and in an installed wheel."""

from pathlib import Path

PACKAGE = Path(__file__).resolve().parent
IN_CHECKOUT = not (PACKAGE / "data").is_dir()
DATA = PACKAGE.parents[1] if IN_CHECKOUT else PACKAGE / "data"

PATCHES = DATA / "patches"
LOCK = DATA / "vllm" / "lock.json"
COREX = Path("/usr/local/corex")  # the BI-V100's software


def cache_folder() -> Path:
    from platformdirs import user_cache_path  # not at the top: patching needs only the standard library

    return user_cache_path("vllm-graft")


def vendored_trees() -> Path:
    return LOCK.parent if IN_CHECKOUT else cache_folder() / "vllm"
