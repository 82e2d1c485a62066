"""Rewrites a vLLM tree in place. Uses only the standard library, and never imports torch or vLLM."""

from vllm_graft.patching.edits import Append, Around, Before, Cut, Overridable, Provide, Replace

__all__ = ["Append", "Around", "Before", "Cut", "Overridable", "Provide", "Replace"]
