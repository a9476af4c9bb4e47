"""Choosing the frames that are worth labelling, and reading their labels."""
