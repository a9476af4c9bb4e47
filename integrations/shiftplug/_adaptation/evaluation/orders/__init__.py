"""The orders in which a stream is played."""
