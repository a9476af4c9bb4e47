"""The prompt: a filter on single images, and the ways to find its parts from the images alone."""
