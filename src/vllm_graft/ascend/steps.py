"""Torch forms of the Triton kernels that make a step's inputs and note its results.

They take the launchers' arguments, but none serves speculation. No form reads a device tensor on the host, so they work
on whole buffers and mask what lies beyond the step. `idx_mapping: [requests]` gives each request's slot in the state.
"""

import torch
from torch import Tensor


def token_owners(query_start_loc: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """For `count` places of the input: the request there, the place in its query, and whether the step gets so far."""
    starts, places = query_start_loc.long(), torch.arange(count, device=query_start_loc.device)
    owners = torch.searchsorted(starts[1:], places, right=True).clamp_(max=len(starts) - 2)
    return owners, places - starts[owners], places < starts[-1]


def prepare_prefill_inputs(
    input_ids: Tensor,
    _next_prefill_tokens: Tensor,  # only a speculator reads it
    idx_mapping: Tensor,
    query_start_loc: Tensor,
    prefill_token_ids: Tensor,
    prefill_len: Tensor,
    num_computed_tokens: Tensor,
) -> None:
    owners, offsets, in_step = token_owners(query_start_loc, len(input_ids))
    slots = idx_mapping.long()[owners]
    positions = num_computed_tokens[slots] + offsets
    tokens = prefill_token_ids[slots, positions.clamp(max=prefill_token_ids.shape[1] - 1)]
    input_ids.copy_(torch.where(in_step & (positions < prefill_len[slots]), tokens, input_ids))


def prepare_pos_seq_lens(
    idx_mapping: Tensor, query_start_loc: Tensor, num_computed_tokens: Tensor, positions: Tensor, seq_lens: Tensor
) -> None:
    computed = num_computed_tokens[idx_mapping.long()]
    owners, offsets, in_step = token_owners(query_start_loc, len(positions))
    positions.copy_(torch.where(in_step, computed[owners] + offsets, positions))
    seq_lens.zero_()[: len(computed)] = computed + query_start_loc[1:] - query_start_loc[:-1]


def combine_sampled_and_draft_tokens(
    input_ids: Tensor,
    idx_mapping: Tensor,
    last_sampled_tokens: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    prefill_len: Tensor,
    *_drafts: object,
) -> Tensor:
    """Feeds each decode its last token. Returns the places whose logits are wanted."""
    slots, lasts = idx_mapping.long(), query_start_loc[1:].long() - 1
    sampled = last_sampled_tokens[slots, 0].to(input_ids.dtype)
    input_ids[lasts] = torch.where(seq_lens > prefill_len[slots], sampled, input_ids[lasts])
    return lasts


def post_update(
    idx_mapping: Tensor,
    num_computed_tokens: Tensor,
    last_sampled_tokens: Tensor,
    output_bin_counts: Tensor,
    sampled_tokens: Tensor,
    num_sampled: Tensor,
    _num_rejected: Tensor,
    query_start_loc: Tensor,
) -> None:
    """`sampled_tokens: [requests, 1]`. `num_sampled` is 0 in the middle of a prompt, and otherwise 1."""
    slots = idx_mapping.long()
    last_sampled_tokens[slots] = torch.where(num_sampled[:, None] > 0, sampled_tokens, last_sampled_tokens[slots])
    output_bin_counts[slots, sampled_tokens[:, 0]] += num_sampled
    num_computed_tokens[slots] += query_start_loc[1:] - query_start_loc[:-1]
