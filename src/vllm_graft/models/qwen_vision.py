"""The vision tower of Qwen3.5 and Qwen3.6. Patches go in the order of the merged tokens that they become."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from vllm.distributed import tensor_model_parallel_all_reduce as all_reduce

from vllm_graft.kernels.attention.paged import PagedAttention, Planner
from vllm_graft.kernels.attention.spec import Span, Spec
from vllm_graft.kernels.pointwise import rotary_table, rotate_
from vllm_graft.kernels.upload import Upload
from vllm_graft.models.checkpoint import Checkpoint
from vllm_graft.models.images import Image, ImageRules
from vllm_graft.models.qwen_config import Tower

Tensor = torch.Tensor
PREFIX = "model.visual"
_ROPE_THETA = 10_000.0


class Norm:
    def __init__(self, weights: Checkpoint, name: str, size: int) -> None:
        self.weight, self.bias = (weights.read(f"{name}.{n}", (size,), dtype=torch.float32) for n in ("weight", "bias"))
        self.dtype = weights.dtype

    def __call__(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, self.weight.shape, self.weight, self.bias, 1e-6).to(self.dtype)


class SplitPair:
    """Two linear layers. Ranks share the first's outputs, which are the second's inputs."""

    def __init__(
        self, weights: Checkpoint, names: tuple[str, str], sizes: tuple[int, int, int], copies: int = 1
    ) -> None:
        inputs, middle, outputs = sizes
        own = [weights.share(middle, "vision units", offset=copy * middle) for copy in range(copies)]
        self.first = weights.read(f"{names[0]}.weight", (copies * middle, inputs), *own)
        self.first_bias = weights.read(f"{names[0]}.bias", (copies * middle,), *own)
        self.second = weights.read(f"{names[1]}.weight", (outputs, middle), own[0], dim=1)
        self.second_bias = weights.read(f"{names[1]}.bias", (outputs,), dtype=torch.float32)

    def widen(self, x: Tensor) -> Tensor:
        return F.linear(x, self.first, self.first_bias)

    def narrow(self, x: Tensor) -> Tensor:
        return all_reduce(F.linear(x, self.second)) + self.second_bias


class Block:
    def __init__(self, weights: Checkpoint, name: str, config: Tower) -> None:
        size = config.hidden_size
        self.norm1, self.norm2 = Norm(weights, f"{name}.norm1", size), Norm(weights, f"{name}.norm2", size)
        self.attention = SplitPair(weights, (f"{name}.attn.qkv", f"{name}.attn.proj"), (size, size, size), copies=3)
        names = f"{name}.mlp.linear_fc1", f"{name}.mlp.linear_fc2"
        self.mlp = SplitPair(weights, names, (size, config.intermediate_size, size))


class QwenVision:
    def __init__(self, weights: Checkpoint, config: Tower, rules: ImageRules) -> None:
        size, patch, self.merge = config.hidden_size, config.patch_size, config.spatial_merge_size
        self.config, self.device = config, weights.device
        heads, head_size = weights.share(config.num_heads, "vision heads"), size // config.num_heads
        own = heads.stop - heads.start
        self.spec = Spec(own, own, head_size, self.merge**2, weights.dtype, head_size**-0.5, causal=False)

        # A still image fills every frame of the convolution, whose stride is its size: that is one matmul.
        shape = (size, 3, config.temporal_patch_size, patch, patch)
        kernel = weights.read(f"{PREFIX}.patch_embed.proj.weight", shape, dtype=torch.float32)
        self.patch_weight = kernel.sum(2).flatten(1).to(weights.dtype)
        self.patch_bias = weights.read(f"{PREFIX}.patch_embed.proj.bias", (size,))
        places = weights.read(f"{PREFIX}.pos_embed.weight", (config.num_position_embeddings, size), dtype=torch.float32)
        self.places = places.unflatten(0, (math.isqrt(len(places)), -1))
        self.blocks = [Block(weights, f"{PREFIX}.blocks.{index}", config) for index in range(config.depth)]
        self.norm, merged = Norm(weights, f"{PREFIX}.merger.norm", size), size * self.merge**2
        names = f"{PREFIX}.merger.linear_fc1", f"{PREFIX}.merger.linear_fc2"
        self.merger = SplitPair(weights, names, (merged, merged, config.out_hidden_size))

        self.mean = 255 * torch.tensor(rules.published.image_mean, device=self.device)
        self.deviation = 255 * torch.tensor(rules.published.image_std, device=self.device)
        self.frequencies = (_ROPE_THETA ** -(torch.arange(head_size // 4) / (head_size // 4))).to(self.device)
        tokens = rules.most_pixels // rules.side**2
        self.largest_image = Image(0, 1, tokens, b"", bytes(3 * tokens * rules.side**2))

    def reduces(self, image: Image) -> list[tuple[int, int]]:
        tokens = image.rows * image.columns
        patches = (tokens * self.merge**2, self.config.hidden_size)
        return [*[patches] * (2 * len(self.blocks)), (tokens, self.config.out_hidden_size)]

    def encode(self, image: Image, planner: Planner) -> Tensor:
        spec, patch = self.spec, self.config.patch_size
        rows, columns, tokens = image.rows * self.merge, image.columns * self.merge, image.rows * image.columns
        pixels = torch.frombuffer(bytearray(image.pixels), dtype=torch.uint8).to(self.device, non_blocking=True)
        pixels = (pixels.view(rows, patch, columns, patch, 3) - self.mean) / self.deviation
        patches = self._in_order(pixels.permute(0, 2, 4, 1, 3)).flatten(1).to(spec.dtype)
        across = self._stretch(columns) @ self.places
        places = (self._stretch(rows) @ across.flatten(1)).view(rows, columns, -1)
        x = self._in_order(places) + F.linear(patches, self.patch_weight, self.patch_bias)

        grid = torch.meshgrid(*(torch.arange(n, device=self.device) for n in (rows, columns)), indexing="ij")
        angles = (self._in_order(torch.stack(grid, -1))[..., None] * self.frequencies).flatten(1)
        rotary = rotary_table(angles.cos(), angles.sin())
        attend = PagedAttention([Span(0, len(x), len(x), np.arange(tokens))], [spec], planner, Upload(self.device))
        cache = patches.new_empty((2, tokens, spec.block_size, spec.heads, spec.head_size))
        for block in self.blocks:
            heads = block.attention.widen(block.norm1(x)).view(len(x), 3 * spec.heads, -1)
            query, key = rotate_(heads[:, : 2 * spec.heads].float(), rotary).to(spec.dtype).chunk(2, 1)
            x += block.attention.narrow(attend(spec, query, key, heads[:, 2 * spec.heads :], cache).flatten(1))
            x += block.mlp.narrow(F.gelu(block.mlp.widen(block.norm2(x)), approximate="tanh"))
        return self.merger.narrow(F.gelu(self.merger.widen(self.norm(x).view(tokens, -1))))

    def _in_order(self, grid: Tensor) -> Tensor:
        """From [rows, columns, ...] to [patches, ...]."""
        return grid.unflatten(1, (-1, self.merge)).unflatten(0, (-1, self.merge)).transpose(1, 2).flatten(0, 3)

    def _stretch(self, count: int) -> Tensor:
        """The matrix that interpolates one side of the learned places linearly to `count`, corner to corner."""
        side = len(self.places)
        wanted = torch.arange(count, device=self.device)[:, None] * ((side - 1) / max(1, count - 1))
        return (1 - (wanted - torch.arange(side, device=self.device)).abs()).clamp_(min=0)
