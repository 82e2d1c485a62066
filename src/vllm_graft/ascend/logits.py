"""Torch forms of the Triton kernels that change or score logits. `logits: [rows, vocabulary]`."""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vllm_graft.kernels.upload import Upload

_WORD = 32  # a set of tokens is a row of int32, with token n at bit n % 32 of word n // 32


@functools.cache
def _bits(device: torch.device) -> Tensor:
    """A table, so that the device need not shift."""
    return torch.from_numpy(np.left_shift(1, np.arange(_WORD)).astype(np.int32)).to(device)


def _members(sets: Tensor, vocab_size: int) -> Tensor:
    return (sets[..., None] & _bits(sets.device)).flatten(-2)[:, :vocab_size] != 0


def bincount(tokens: Tensor, prefill_len: int, prompt_len: int, prompt_set: Tensor, output_counts: Tensor) -> None:
    """One request's statistics. After a preemption, `tokens` goes on beyond the prompt."""
    tokens = tokens[:prefill_len].long()
    in_prompt = prompt_set.new_zeros(len(prompt_set) * _WORD).index_fill_(0, tokens[:prompt_len], 1)
    prompt_set.copy_((in_prompt.view(-1, _WORD) * _bits(tokens.device)).sum(-1))
    output_counts.zero_()
    if prefill_len > prompt_len:
        output_counts.index_add_(0, tokens[prompt_len:], output_counts.new_ones(prefill_len - prompt_len))


def apply_penalties(logits: Tensor, metadata: Any) -> None:
    """In place, on float32. The kernel also divides by the temperature, which `sample` does here."""
    slots, repetition = metadata.idx_mapping.long(), metadata.repetition_penalty[:, None]
    counts = metadata.output_bin_counts[slots]
    in_output = counts > 0
    seen = _members(metadata.prompt_bin_mask[slots], logits.shape[1]) | in_output
    logits.copy_(torch.where(seen, torch.where(logits > 0, logits / repetition, logits * repetition), logits))
    logits.sub_(metadata.frequency_penalty[:, None] * counts).sub_(metadata.presence_penalty[:, None] * in_output)


def apply_grammar_bitmask(
    logits: Tensor, req_ids: list[str], grammar_req_ids: list[str], bitmask: np.ndarray, buffers: Any
) -> None:
    """`bitmask` has the allowed tokens of each of `grammar_req_ids`."""
    buffers.grammar_bitmask.np[: len(bitmask)] = bitmask
    allowed = _members(buffers.grammar_bitmask.copy_to_gpu(len(bitmask)), logits.shape[1])
    row_of = {req_id: row for row, req_id in enumerate(req_ids)}
    (rows,) = Upload(logits.device)([row_of[req_id] for req_id in grammar_req_ids])
    logits[rows] = logits[rows].masked_fill_(~allowed, -torch.inf)


def token_logprobs(logits: Tensor, token_ids: Tensor) -> Tensor:
    """`token_ids: [rows, any]`."""
    return logits.float().log_softmax(-1).gather(-1, token_ids)


def count_likelier(logits: Tensor, token_ids: Tensor) -> Tensor:
    """`token_ids: [rows]`."""
    return (logits > logits.gather(-1, token_ids[:, None])).sum(-1)
