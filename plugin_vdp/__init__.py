"""Visual Domain Prompt (Gan et al., AAAI 2023): a frozen classifier, and a prompt learned on its input.

`VDP` is the paper's method. `VDPPlus` and `FewLabels` are ours.
"""

import lazy_loader as _lazy_loader

# __init__.pyi says where each name is. It is imported on first use, so that listing plugins imports no torch.
__getattr__, __dir__, __all__ = _lazy_loader.attach_stub(__name__, __file__)
