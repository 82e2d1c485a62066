"""The least time that a step can take: its bytes at the card's copy rate, or its arithmetic at its matmul rate."""

from types import SimpleNamespace

from tests.support import shapes


class Floors:
    """Weights and activations have 16 bits, and recurrent states 32."""

    def __init__(self, shape, ceilings):
        c, self.ceilings = SimpleNamespace(**shapes.SHAPES[shape]), ceilings
        hybrid, size = hasattr(c, "head_dim"), getattr(c, "head_dim", c.hidden_size // c.num_attention_heads)
        self.layers, self.attending = c.num_hidden_layers, c.num_hidden_layers // (4 if hybrid else 1)
        self.queries, self.keys = c.num_attention_heads * size, c.num_key_value_heads * size
        self.attention = c.hidden_size * ((2 + hybrid) * self.queries + 2 * self.keys)
        self.head, self.join, self.delta, self.state = c.hidden_size * c.vocab_size, 2 * c.hidden_size**2, 0, 0
        if hybrid:
            values = c.linear_num_value_heads * c.linear_value_head_dim
            self.delta = c.hidden_size * (2 * c.linear_num_key_heads * c.linear_key_head_dim + 3 * values)
            self.state = values * c.linear_key_head_dim
        self.expert, self.picks = 3 * c.hidden_size * getattr(c, "moe_intermediate_size", 0), 0
        if self.expert:
            self.mlp, self.picks = c.hidden_size * (3 * c.shared_expert_intermediate_size + c.num_experts), 8
        else:
            self.mlp = 3 * c.hidden_size * c.intermediate_size
        self.has_draft_head = hybrid

    def ms(self, new, cached, sequences=1, experts=0, drafts=0):
        """`experts` is how many routed ones a layer reads. `new` includes the drafts."""
        recurrent = self.layers - self.attending
        dense = self.attending * self.attention + recurrent * self.delta + self.layers * self.mlp
        keys, guesses = sequences * (cached + new) * 2 * self.keys, drafts * self.has_draft_head
        read = dense + self.head + self.layers * experts * self.expert + self.attending * keys
        read += guesses * (self.join + self.attention + self.mlp + self.picks * self.expert + self.head + keys)
        states = sequences * recurrent * self.state * (2 + drafts)
        products = dense + self.layers * self.picks * self.expert + recurrent * 3 * self.state
        products += self.attending * 2 * self.queries * (cached + new / 2)
        return max(
            (2 * read + 4 * states) / self.ceilings["copy_gb_per_s"] / 1e6,
            2 * products * new * sequences / self.ceilings["matmul_tflops"] / 1e9,
        )
