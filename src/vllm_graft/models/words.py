"""A vocabulary's embeddings and output head, each rank holding a run of its tokens."""

import torch
import torch.nn.functional as F
from vllm.distributed import tensor_model_parallel_all_reduce as all_reduce
from vllm.distributed import tensor_model_parallel_gather as gather

from vllm_graft.kernels.ops import Ops
from vllm_graft.models.checkpoint import Checkpoint
from vllm_graft.models.qwen_config import Text


class Words:
    def __init__(self, weights: Checkpoint, name: str, config: Text, ops: Ops) -> None:
        self.size, self.ops, self.sharded = config.vocab_size, ops, weights.ranks > 1
        self.padded = -(-self.size // weights.ranks) * weights.ranks
        self.own = own = weights.share(self.padded, "tokens")

        def read(name: str) -> torch.Tensor:
            rows = weights.read(name, (self.size, config.hidden_size), slice(own.start, min(own.stop, self.size)))
            return F.pad(rows, (0, 0, 0, own.stop - self.size)) if own.stop > self.size else rows

        self.embedding = read(name)
        self.head = self.embedding if config.tie_word_embeddings else read("lm_head.weight")

    def embed(self, tokens: torch.Tensor) -> torch.Tensor:
        if not self.sharded:
            return self.embedding.index_select(0, tokens)
        nearest = tokens.clamp(self.own.start, self.own.stop - 1)
        return all_reduce(self.embedding.index_select(0, nearest - self.own.start).mul_((nearest == tokens)[:, None]))

    def logits(self, hidden: torch.Tensor) -> torch.Tensor | None:
        """On rank 0."""
        logits = gather(self.ops.linear(hidden, self.head))
        return None if logits is None else logits[:, : self.size]

    def best(self, hidden: torch.Tensor) -> torch.Tensor:
        """The likeliest tokens, on every rank."""
        logits = self.ops.linear(hidden, self.head)
        if self.sharded:
            logits = all_reduce(F.pad(logits, (self.own.start, self.padded - self.own.stop)))
        return logits[:, : self.size].argmax(-1)
