"""A model's task: how to read its output, measure its uncertainty, and flip or warp it with the image."""
