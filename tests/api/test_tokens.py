from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from tests.support.engine import SMOLLM

pytestmark = pytest.mark.floor


@pytest.fixture(scope="module")
def tokens():
    from vllm_graft.api.tokens import Tokens

    return Tokens(AutoTokenizer.from_pretrained(SMOLLM), 8192, 49152)


@given(
    st.lists(
        st.sampled_from(["<|im_start|>", "<|im_end|>", "user", " ", "\n", "\r\n", "é", "12", "<|im"])
        | st.text(max_size=4)
    )
)
def test_pieces_give_the_tokens_of_the_whole(tokens, parts):
    text = "".join(parts)
    assert tokens.of_conversation(text, "") == tokens.tokenizer.encode(text, add_special_tokens=False)


def test_only_new_turns_are_tokenized(tokens):
    history = "".join(f"<|im_start|>user\nturn {number}<|im_end|>\n" for number in range(50))
    tokens.of_conversation(history, "")
    with mock.patch.object(tokens, "tokenizer", wraps=tokens.tokenizer) as tokenizer:
        tokens.of_conversation(history + "<|im_start|>user\nnew", "")
    assert tokenizer.call_args.args == (["<|im_start|>user\nnew"],)
