"""The ops that the plugin calls for a dense model. They refuse index types that CANN refuses."""

import torch


def npu_rms_norm(self, gamma, epsilon=1e-6):
    scale = (self.float().square().mean(-1, keepdim=True) + epsilon).rsqrt()
    return (self * scale).to(self.dtype) * gamma, scale


def npu_add_rms_norm(x1, x2, gamma, epsilon=1e-6):
    return *npu_rms_norm(x1 + x2, gamma, epsilon), x1 + x2


def npu_format_cast(self, acl_format):
    """A format changes where the elements lie, and not their values."""
    return self


def npu_swiglu(self, dim=-1):
    gate, up = self.chunk(2, dim)
    return torch.nn.functional.silu(gate) * up


def npu_apply_rotary_pos_emb(query, key, cos, sin):
    def turned(heads):
        first, second = heads.chunk(2, -1)
        return heads * cos + torch.cat([-second, first], -1) * sin

    return turned(query), turned(key)


def _npu_rotary_embedding(positions, query, key, head_size, cos_sin_cache, is_neox_style):
    assert is_neox_style
    cos, sin = (half.repeat(1, 2)[:, None] for half in cos_sin_cache[positions].chunk(2, -1))
    heads = [each.view(len(positions), -1, head_size) for each in (query, key)]
    for before, after in zip(heads, npu_apply_rotary_pos_emb(*heads, cos, sin)):
        before.copy_(after)


def _npu_reshape_and_cache(key, value, key_cache, value_cache, slot_indices):
    assert slot_indices.dtype == torch.int32
    key_cache.flatten(0, 1)[slot_indices] = key
    value_cache.flatten(0, 1)[slot_indices] = value


def _npu_matmul_add_fp32(x, weight, C):
    C += x.T.float() @ weight.float()


def _paged(cache, blocks, length):
    assert blocks.dtype == torch.int32
    return cache[blocks[: -(-length // cache.shape[1])]].flatten(0, 1)[:length]


def _attend(query, key, value, scale):
    """Causal, with the queries last. query: [new, heads, size]."""
    key, value = (each.reshape(len(each), -1, query.shape[-1]) for each in (key, value))
    visible = torch.ones(len(query), len(key), dtype=torch.bool).tril(len(key) - len(query))
    heads_first = (each.transpose(0, 1) for each in (query, key, value))
    output = torch.nn.functional.scaled_dot_product_attention(*heads_first, visible, scale=scale, enable_gqa=True)
    return output.transpose(0, 1)


def _npu_paged_attention(
    query, key_cache, value_cache, num_kv_heads, num_heads, scale_value, block_table, context_lens, out
):
    assert context_lens.dtype == torch.int32 and len(query) == len(block_table) == len(context_lens)
    for row, (blocks, length) in enumerate(zip(block_table, context_lens.tolist())):
        context = (_paged(cache, blocks, length) for cache in (key_cache, value_cache))
        out[row] = _attend(query[row : row + 1], *context, scale_value)[0]


def npu_fused_infer_attention_score(
    query,
    key,
    value,
    *,
    atten_mask,
    actual_seq_lengths,
    actual_seq_lengths_kv,
    block_table,
    num_heads,
    scale,
    input_layout,
    num_key_value_heads,
    sparse_mode,
    block_size,
):
    """Query lengths are running sums. So are those of the keys, unless they are paged."""
    assert (input_layout, sparse_mode, block_size) == ("TND", 3, 128)
    assert atten_mask.shape == (2048, 2048) and atten_mask[0, 1] and not atten_mask[1, 1]
    outputs = []
    for row, (start, stop) in enumerate(zip([0, *actual_seq_lengths], actual_seq_lengths)):
        if block_table is None:
            context = key[start:stop], value[start:stop]
        else:
            context = (_paged(cache, block_table[row], actual_seq_lengths_kv[row]) for cache in (key, value))
        outputs.append(_attend(query[start:stop], *context, scale))
    return torch.cat(outputs), None
