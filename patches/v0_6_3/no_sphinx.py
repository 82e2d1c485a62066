"""Where a stray folder is named `sphinx`, importing scipy, and so Transformers, fails after vLLM.

vLLM tries to import Sphinx to learn whether its docs are being built. Goes when it stops.
"""

from vllm_graft.patching import Replace

EDITS = [
    Replace("entrypoints/openai/protocol.py", "", "try: from sphinx", "_LONG_INFO = torch.iinfo(torch.long)"),
    Replace("platforms/cuda.py", "", "try: from sphinx", ""),
]
