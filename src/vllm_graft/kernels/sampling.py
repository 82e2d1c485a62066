"""Sampling from rows of logits, with no host read."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

_SORTED_ROWS = 32  # a sort takes several times its input's memory


class Draw(NamedTuple):
    temperature: float = 0.0  # 0 takes the best token
    top_k: int = 0  # 0 is off
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None  # the same seed gives a row the same noise, whatever else is in the batch


def checked_sample(logits: torch.Tensor, draws: Sequence[Draw]) -> torch.Tensor:
    """The token is -1 for a row whose best logit is not finite. Leaves `logits`, which may have any type, as it is."""
    own = logits.to(torch.float32, copy=True)
    finite = own.amax(-1).isfinite()
    return torch.where(finite, sample(own, draws), -1)


def sample(logits: torch.Tensor, draws: Sequence[Draw]) -> torch.Tensor:
    """One token for each row. Uses `logits`, in float32, as scratch space."""
    if not any(draw.temperature for draw in draws):
        return logits.argmax(-1)

    width = logits.shape[1]
    settings = [
        (
            draw.temperature or 1.0,
            float(draw.temperature > 0),
            math.log(draw.min_p) if draw.min_p else -math.inf,
            min(draw.top_k or width, width),
            draw.top_p if draw.top_p < 1 else math.inf,
        )
        for draw in draws
    ]
    table = torch.tensor(settings).to(logits.device, non_blocking=True)
    temperature, noisy, log_min_p, top_k, top_p = table.T[..., None]
    logits.div_(temperature)
    if any(draw.min_p for draw in draws):
        least = logits.amax(-1, keepdim=True) + log_min_p
    for start in range(0, len(draws), _SORTED_ROWS):
        rows = slice(start, start + _SORTED_ROWS)
        if ranked := max((min(d.top_k or width, width) for d in draws[rows] if d.top_k or d.top_p < 1), default=0):
            _truncate(logits[rows], ranked, top_k[rows], top_p[rows])
    if any(draw.min_p for draw in draws):
        logits.masked_fill_(logits < least, -torch.inf)

    # The best of logits plus Gumbel noise is a draw from their softmax.
    noise = torch.empty_like(logits).exponential_()
    for row, draw in enumerate(draws):
        if draw.seed is not None and draw.temperature:
            noise[row].exponential_(generator=torch.Generator(logits.device).manual_seed(draw.seed))
    return logits.addcmul_(noise.clamp_(min=1e-20).log_(), noisy, value=-1).argmax(-1)


def _truncate(logits: torch.Tensor, ranked: int, top_k: torch.Tensor, top_p: torch.Tensor) -> None:
    """Applies top-k, then top-p to what is left. Tokens that tie with the last one kept stay too."""
    best = logits.topk(ranked).values if ranked < logits.shape[1] else logits.sort(descending=True).values
    beyond_k = torch.arange(ranked, device=logits.device) >= top_k
    shares = best.masked_fill(beyond_k, -torch.inf).softmax(-1)
    kept = (~beyond_k & (shares.cumsum(-1) - shares < top_p)).sum(-1, keepdim=True)
    least = best.gather(-1, (kept - 1).clamp_(min=0)).masked_fill_(top_k > ranked, -torch.inf)
    logits.masked_fill_(logits < least, -torch.inf)
