"""The small JSON files beside a model's weights, which people edit by hand."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec
import torch

from vllm_graft.errors import GraftError

T = TypeVar("T")
Size = Annotated[int, msgspec.Meta(gt=0)]
Count = Annotated[int, msgspec.Meta(ge=0)]
Positive = Annotated[float, msgspec.Meta(gt=0, lt=1e38)]  # finite in float32 too; NaN meets no bound
_NAMES = "config", "generation_config", "tokenizer_config", "preprocessor_config", "special_tokens_map"


def typed(stored: dict[str, Any], kind: type[T], file: str) -> T:
    """The fields that a dataclass names. A null counts as missing."""
    try:
        return msgspec.convert({name: value for name, value in stored.items() if value is not None}, kind, strict=False)
    except msgspec.ValidationError as error:
        raise GraftError(f"{file} cannot be used: {error}") from None


@contextlib.contextmanager
def reading(model: str) -> Iterator[None]:
    """Around the loaders of Transformers and vLLM. They refuse a byte order mark, take some broken files for missing
    ones, and meet a value of the wrong type with an error of any kind."""
    for path in filter(Path.is_file, (Path(model, f"{name}.json") for name in _NAMES)):
        try:
            stored = json.loads(path.read_text(encoding="utf-8-sig"))
        except ValueError as error:
            raise GraftError(f"{path} is not valid JSON: {error}") from None
        if not isinstance(stored, dict):
            raise GraftError(f"{path} must hold a JSON object")

    def loads(text: Any, **options: Any) -> Any:
        return strict(text.removeprefix("\N{BYTE ORDER MARK}") if isinstance(text, str) else text, **options)

    strict, json.loads = json.loads, loads  # type: ignore[assignment]
    try:
        yield
    except (GraftError, ValueError, OSError, MemoryError, torch.cuda.OutOfMemoryError):
        raise
    except Exception as error:
        cause = " ".join(f"{type(error).__name__}: {error}".split())
        raise GraftError(f"cannot load {model} ({cause}). If its JSON files were edited, check their values") from error
    finally:
        json.loads = strict
