"""The plugin imports this of CANN for sleep mode."""

memcpy = None
