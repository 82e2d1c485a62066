"""`vllm-graft doctor`: what works on the device at hand, and how fast."""
