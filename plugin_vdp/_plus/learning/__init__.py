"""Finding, learning and judging a domain's prompt, a few passes of the model at a time."""
