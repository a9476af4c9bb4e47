"""Training networks on a set, from scratch or from a pretrained backbone, and testing them on real images."""
