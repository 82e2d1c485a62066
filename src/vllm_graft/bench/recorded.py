"""The user's own requests."""

import json
from pathlib import Path

from vllm_graft.bench.client import Body
from vllm_graft.errors import GraftError


def read(path: Path) -> list[str]:
    """The lines that hold requests, all checked now so that a bad one cannot end a long run."""
    lines = []
    for number, raw in enumerate(path.read_bytes().splitlines(), 1):
        try:
            if line := raw.decode("utf-8-sig").strip():
                parse(line)
                lines.append(line)
        except UnicodeDecodeError:
            raise GraftError(f"{path}, line {number}: not UTF-8; save the file as UTF-8") from None
        except json.JSONDecodeError as error:
            problem = f"not JSON ({error.msg}, column {error.colno})"
            raise GraftError(f"{path}, line {number}: {problem}; put one whole request on each line") from None
        except ValueError as error:
            raise GraftError(f"{path}, line {number}: {error}") from None
    if not lines:
        raise GraftError(f"{path} holds no requests")
    return lines


def parse(line: str) -> Body:
    """A chat request, bare or as the `body` of a line of OpenAI's batch format."""
    # The client could send neither NaN, which is refused here, nor half of an emoji, which JavaScript's logs may hold.
    sendable = json.dumps(json.loads(line), ensure_ascii=False, allow_nan=False).encode(errors="replace")
    match json.loads(sendable):
        case {"messages": [_, *_]} as body:
            return body
        case {"body": {"messages": [_, *_]} as body}:
            return body
    raise ValueError('a request must be an object with a list of "messages"')
