"""What `shiftplug condense` does around a provider: its advice, and the files that it writes."""
