"""Which optional packages are installed. Asking imports none of them."""

from importlib.util import find_spec


def can_write_onnx() -> bool:
    return all(map(find_spec, ("onnx", "onnxruntime", "onnxscript")))
