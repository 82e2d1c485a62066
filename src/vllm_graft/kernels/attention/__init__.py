"""Paged attention in three forms: a float32 reference, torch and Triton.

A form is built once a step from the step's spans, and then called by every layer:

    form(query, key_cache, value_cache, out)

    query, out:             [tokens, heads, head_size]
    key_cache, value_cache: [blocks, block_size, kv_heads, head_size], with the step's own tokens already written

It fills only its spans' rows of `out`. The torch forms read unused slots and give them no weight, so those must be
finite.
"""
