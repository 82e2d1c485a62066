"""No tokenizer loads under Transformers 5, and those that it saves do not load under 4.

An attribute went, and class names and special tokens are stored differently. Goes when vLLM handles both.
"""

from vllm_graft.patching import Before

EDITS = [
    Before("transformers_utils/tokenizer.py", "", "logger =", "from vllm_graft.models.hf_compat import AutoTokenizer"),
]
