"""Test-time adaptation methods and data providers, loaded as plugins."""

import lazy_loader as _lazy_loader

# __init__.pyi says where each name is. It is imported on first use, so that listing plugins imports no torch.
__getattr__, __dir__, _names = _lazy_loader.attach_stub(__name__, __file__)
__all__ = [name for name in _names if name != "toolkit"]
