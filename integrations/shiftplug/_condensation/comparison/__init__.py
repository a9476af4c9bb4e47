"""Whether condensing is worth it: the condensed set beside cheap picks of real images, and beside all the data."""
