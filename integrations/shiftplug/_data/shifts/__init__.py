"""The detector of shifts, which needs no model. `vdp-plus` and the drift report both use it."""
