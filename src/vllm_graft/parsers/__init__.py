"""Text in, events out, in time linear in the text. However a stream is cut, the events join to the same result."""
