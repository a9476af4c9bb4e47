"""Training fresh networks on a set, and testing them on real images."""
