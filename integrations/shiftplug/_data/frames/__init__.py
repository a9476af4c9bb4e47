"""Frames without labels, one at a time: from folders, videos and any iterable."""
