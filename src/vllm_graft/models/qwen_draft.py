"""The checkpoint's multi-token prediction head: one layer that guesses the token after the next.

Its input pairs a token with the model's hidden state before it. The pair's key and value stand at the token's own
position, so that they depend on no later token, and the prefix cache can share them like any others.
"""

import torch

from vllm_graft.models.checkpoint import Checkpoint
from vllm_graft.models.interface import GUESS
from vllm_graft.models.qwen_config import Text
from vllm_graft.models.qwen_layers import GatedAttention, Layer, Step, norm_weight
from vllm_graft.models.words import Words

Tensor = torch.Tensor
PREFIX = "mtp."


class DraftHead:
    def __init__(
        self, weights: Checkpoint, config: Text, number: int, block_size: int, words: Words, model_norm: Tensor
    ) -> None:
        size, self.eps, self.words, self.model_norm = config.hidden_size, config.rms_norm_eps, words, model_norm
        norms = [norm_weight(weights, f"mtp.pre_fc_norm_{part}", size) for part in ("embedding", "hidden")]
        self.join = weights.read("mtp.fc.weight", (size, 2 * size)).mul_(torch.cat(norms))
        self.layer = Layer(weights, "mtp.layers.0", config, "full_attention", number, block_size, words.ops)
        self.norm = norm_weight(weights, "mtp.norm", size)
        assert isinstance(self.layer.mixer, GatedAttention)
        self.attention = self.layer.mixer

    def remember(self, embedded: Tensor, hidden: Tensor, step: Step) -> None:
        """Writes the keys and values of a step's tokens, which takes neither attention nor the MLP."""
        ops, carry = step.ops, step.batch.carry
        assert carry
        hidden = ops.normed(hidden.clone().mul_(self.model_norm), self.eps)
        previous = torch.cat([carry.kept.index_select(0, carry.sources), hidden]).index_select(0, carry.previous)
        carry.kept.index_copy_(0, carry.saved_slots, hidden.index_select(0, carry.saved_rows))
        joined = ops.linear(torch.cat([ops.normed(embedded, self.eps), previous], 1), self.join)
        joined.mul_(step.batch.positions[0, :, None] > 0)  # the head was trained with no entry for the first token
        self.attention.store(ops.linear(ops.normed(joined, self.eps), self.attention.projection), step)

    def guess(self, step: Step) -> None:
        """Each pass guesses every sequence's next draft, and leaves one that is given as it is."""
        ops, batch = step.ops, step.batch
        assert batch.carry
        hidden = batch.carry.kept.index_select(0, batch.carry.sources)
        tokens = batch.tokens.view(len(hidden), -1).unbind(1)
        cos, sin = (table.unflatten(0, (len(hidden), -1)) for table in step.rotary)
        for number, attention in enumerate(batch.guesses):
            embedded = ops.normed(self.words.embed(tokens[number]), self.eps)
            hidden = ops.normed(hidden, self.eps) if number else hidden
            stream = ops.residual(ops.linear(torch.cat([embedded, hidden], 1), self.join), self.eps, ops.linear)
            own_step = Step(ops, batch, attention, (cos[:, number], sin[:, number]))
            hidden = stream.normed(self.layer(None, stream, own_step)).mul_(self.norm)
            given = tokens[number + 1]
            given.copy_(torch.where(given == GUESS, self.words.best(hidden), given))
