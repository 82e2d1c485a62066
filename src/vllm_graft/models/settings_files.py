"""The small JSON files beside a model's weights, which people edit by hand."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vllm_graft.errors import GraftError

_NAMES = "config", "generation_config", "tokenizer_config", "preprocessor_config", "special_tokens_map"


@contextlib.contextmanager
def reading(model: str) -> Iterator[None]:
    """Around Transformers' loaders. They refuse a byte order mark, and take some broken files for missing ones."""
    for path in (Path(model, f"{name}.json") for name in _NAMES):
        try:
            path.is_file() and json.loads(path.read_text(encoding="utf-8-sig"))
        except ValueError as error:
            raise GraftError(f"{path} is not valid JSON: {error}") from None

    def loads(text: Any, **options: Any) -> Any:
        return strict(text.removeprefix("\N{BYTE ORDER MARK}") if isinstance(text, str) else text, **options)

    strict, json.loads = json.loads, loads  # type: ignore[assignment]
    try:
        yield
    finally:
        json.loads = strict
