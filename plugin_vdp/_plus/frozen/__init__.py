"""`vdp-plus` with no state: the same formulas, arranged as a graph that exports and runs fast in ONNX Runtime."""
