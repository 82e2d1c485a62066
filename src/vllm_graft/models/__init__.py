"""The models that our runner drives: Qwen3.5 and Qwen3.6, written here, and vLLM's own decoders."""
