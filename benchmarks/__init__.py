"""The measurements behind docs/results. Run `python -m benchmarks` from a clone."""
