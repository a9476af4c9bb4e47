"""Adds prompt tokens to a vision transformer of timm or Hugging Face, and reads its class token."""

import re
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from shiftplug._core.errors import Unsuitable

# The norm layer that follows each block: the next block's first, and at last the network's own.
_NORMS = re.compile(r"blocks\.[1-9]\d*\.norm1|norm|.*\.[1-9]\d*\.layernorm_before|layernorm")


def find_vit(model: nn.Module, user: str = "a token prompt") -> tuple[nn.Module, nn.Module]:
    """The ViT in `model`, and its layer that takes the tokens once they have their positions."""
    vit: Any
    for vit in model.modules():
        kinds = {kind.__name__ for kind in type(vit).__mro__}
        if "VisionTransformer" in kinds and hasattr(vit, "patch_drop") and vit.global_pool == "token":
            return vit, vit.patch_drop
        if kinds & {"ViTModel", "DeiTModel"}:
            return vit, vit.embeddings.dropout
    raise Unsuitable(f"{user} needs a timm or Hugging Face ViT that reads its class token; choose another method")


class AddTokens(nn.Module):
    """Appends `prompt` (tokens, width). Attention ignores the order, and the model's own tokens keep their places."""

    prompt: Tensor

    def __init__(self, prompt: Tensor) -> None:
        super().__init__()
        self.register_buffer("prompt", prompt)

    def forward(self, tokens: Tensor) -> Tensor:
        return torch.cat([tokens, self.prompt.to(tokens).expand(tokens.shape[0], -1, -1)], dim=1)


def class_tokens_and_logits(model: nn.Module, images: Tensor, prompt: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """From one pass under `prompt`: the normalised class token after each block, (N, blocks, width), and the logits."""
    (vit, entry), tokens = find_vit(model), []
    with ExitStack() as hooks:
        if prompt is not None:
            hooks.enter_context(entry.register_forward_pre_hook(lambda _, inputs: AddTokens(prompt)(*inputs)))
        for norm in (layer for name, layer in vit.named_modules() if _NORMS.fullmatch(name)):
            hooks.enter_context(norm.register_forward_hook(lambda _, __, output: tokens.append(output[:, 0].clone())))
        logits = model(images)
    return torch.stack(tokens, dim=1).to(torch.promote_types(logits.dtype, torch.float32)), logits
