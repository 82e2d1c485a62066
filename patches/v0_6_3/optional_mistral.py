"""`import vllm` fails without mistral_common, which only `--tokenizer-mode mistral` uses.

It is imported at the top. Goes when vLLM imports it lazily.
"""

from vllm_graft.patching import Replace

EDITS = [
    Replace(
        "transformers_utils/tokenizers/__init__.py",
        "",
        "from .mistral import",
        """
        from vllm_graft.engine.compat import optional_class
        MistralTokenizer = optional_class(__name__ + ".mistral", "MistralTokenizer", needs="mistral_common")
        """,
    ),
]
