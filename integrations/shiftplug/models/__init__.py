"""Classifiers from RobustBench, timm, torchvision and users' own code."""

__all__: list[str] = []
