"""Dataset condensation with gradient matching (Zhao, Mopuri and Bilen, ICLR 2021)."""

import lazy_loader as _lazy_loader

# __init__.pyi says where each name is. It is imported on first use, so that listing plugins imports no torch.
__getattr__, __dir__, __all__ = _lazy_loader.attach_stub(__name__, __file__)
