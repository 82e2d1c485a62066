"""`vllm-graft bench`: replays agent traffic against an OpenAI-style server, and scores it as ModelHub does."""
