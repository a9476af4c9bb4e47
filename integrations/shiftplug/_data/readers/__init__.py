"""Each kind of file that holds images."""
