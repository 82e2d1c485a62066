"""Gated DeltaNet between its two projections: a causal convolution, the gated delta rule and a gated norm, in float32.

A form is built once a step, and then called by every layer in order:

    form(layer, projected, out)

    projected: [tokens, width]: queries, keys and values (the channels), the output gate, then time and beta
    out:       [tokens, heads * value_size], each head normed to a length of 1, gated, and not yet weighted
"""
