"""Models as they are deployed: ONNX, exported programs, TorchScript and quantised modules."""
