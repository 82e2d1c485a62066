"""Model runner v2 on an Ascend NPU: all that imports vLLM 0.12.0 or vllm-ascend 0.12.0rc1."""
