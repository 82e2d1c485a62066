"""Our parts of vLLM 0.6.3's HTTP server."""
