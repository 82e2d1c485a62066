"""Qwen's multi-token prediction head, which Transformers skips, made of Transformers' own layers."""

import copy

import torch
import transformers


class DraftHead(torch.nn.Module):
    def __init__(self, text_config):
        super().__init__()
        config = copy.deepcopy(text_config)
        config.num_hidden_layers, config.layer_types = 1, ["full_attention"]
        self.body = transformers.Qwen3_5MoeTextModel(config)
        self.body.embed_tokens = None
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden = (copy.deepcopy(self.body.norm) for _ in range(2))
        self.fc = torch.nn.Linear(2 * config.hidden_size, config.hidden_size, bias=False)

    def forward(self, embeddings, hidden):
        """Each token's embedding, and the hidden state before that token."""
        joined = self.fc(torch.cat([self.pre_fc_norm_embedding(embeddings), self.pre_fc_norm_hidden(hidden)], -1))
        return self.body(inputs_embeds=joined, use_cache=False).last_hidden_state

    def tensors(self):
        """Under their published names."""
        return {"mtp." + name.removeprefix("body."): tensor for name, tensor in self.state_dict().items()}
