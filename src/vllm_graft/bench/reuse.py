"""What a perfect prefix cache would serve."""

import json
from collections.abc import Iterator
from typing import Any

from vllm_graft.bench.client import Body

_PIECE = 256  # characters


class IdealCache:
    """Never evicts. It sees text and not tokens, so that it needs no tokenizer.

    A prefix that was an earlier request has that request's `prompt_tokens`. Any other is estimated by its share of
    the characters, in the request of which it is the largest share.
    """

    def __init__(self) -> None:
        self._prefixes: dict[int, tuple[float, int]] = {}  # hash: share of a request, that request's tokens

    def serve(self, body: Body, prompt_tokens: int) -> int:
        """The tokens of this prompt that earlier ones began with."""
        pieces = list(_pieces(body))
        total, length, key, reusable = sum(map(len, pieces)), 0, 0, 0
        for piece in pieces:
            key, length = hash((key, piece)), length + len(piece)
            known = self._prefixes.get(key)
            self._prefixes[key] = share, tokens = max(known or (0, 0), (length / total, prompt_tokens))
            if known:
                reusable = round(share * tokens)
        return min(reusable, prompt_tokens)


def _pieces(body: Body) -> Iterator[str]:
    """In the order of chat templates: tools first."""
    for part in [[body.get("cache_salt"), body.get("tools")], *body["messages"]]:
        text = json.dumps(_with_short_images(part), ensure_ascii=False, sort_keys=True)
        yield from (text[start : start + _PIECE] for start in range(0, len(text), _PIECE))


def _with_short_images(value: Any) -> Any:
    """An image's characters say nothing of its tokens."""
    if isinstance(value, dict):
        return {key: hash(str(each)) if key == "image_url" else _with_short_images(each) for key, each in value.items()}
    return list(map(_with_short_images, value)) if isinstance(value, list) else value
