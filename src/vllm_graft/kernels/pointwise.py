"""Norms and rotary embeddings, computed in float32: squares overflow float16."""

import torch


def rms_norm(x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    x = x.float()
    return (x * x.square().mean(-1, keepdim=True).add_(eps).rsqrt_()).mul_(weight)


def rotary_table(angles: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """From [tokens, pairs], what `rotate_` needs. Made once a step."""
    cos, sin = angles.cos()[:, None], angles.sin()[:, None]
    return torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)


def rotate_(x: torch.Tensor, table: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
    """Turns the leading dimensions of [tokens, heads, head_size]. Dimension i pairs with i + pairs."""
    cos, sin = table
    turned = x[..., : cos.shape[-1]]
    partners = torch.cat(turned.chunk(2, -1)[::-1], -1)
    turned.mul_(cos).addcmul_(partners, sin)
    return x
