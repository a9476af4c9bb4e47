"""Probing or fine-tuning a pretrained backbone on a set, and testing it on real images."""
