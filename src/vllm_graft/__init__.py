"""Patches that make a vendor's frozen vLLM serve current models."""
