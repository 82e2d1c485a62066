"""Our scheduler, runner and sampler, behind vLLM 0.6.3's engine interfaces. docs/architecture.md has the map."""
