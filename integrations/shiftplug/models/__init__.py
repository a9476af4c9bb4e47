"""Classifiers from timm and from users' own code."""

__all__: list[str] = []
