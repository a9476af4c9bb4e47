"""Classifiers from RobustBench, timm, torchvision and users' own code."""
