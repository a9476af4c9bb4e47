"""The drift report: how the input changed, and what the method did about it."""
