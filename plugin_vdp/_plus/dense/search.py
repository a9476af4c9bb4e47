"""What a search tries on frames. The ways to set their tone are rivals, and each starts from the repairs alone."""

from dataclasses import replace

from torch import Tensor

from plugin_vdp._plus.prompt.suggest import suggest
from plugin_vdp._plus.prompt.transform import Prompt, split

_REPAIRS = ("lost", "pattern", "peaks", "denoise")
_SENSOR_REPAIRS, _MIN_FRAMES = ("pattern", "peaks"), 4  # in fewer, a scene's own stripes would be taken for these
_TONES = ("whiten", "stretch", "stretch whiten", "exposure whiten", "levels", "levels whiten")
# Filling pixels hides some of the noise from the denoiser. And in the dark, noise shows only once the tone is set.
PARTS = (*_REPAIRS, "not lost", *_TONES, "denoise", "agnostic")


def suggested(part: str, prompt: Prompt, sample: Tensor, agnostic: Tensor, sharpening: float = 1) -> Prompt | None:
    """None if there is nothing new to try. `sharpening` is the share of the gains by frequency that whitening keeps."""
    if part in _SENSOR_REPAIRS and len(sample) < _MIN_FRAMES:
        return None
    if part == "not lost":
        return replace(prompt, lost=prompt.lost[:0]) if len(prompt.lost) and prompt.denoise else None
    tried: Prompt | None = prompt
    if part in _TONES:
        tried = replace(prompt, exposure=False, levels=False, theta=0 * prompt.theta)
    for name in part.split():
        tried = tried and suggest(name, tried, sample, agnostic, clipped=True)
    if tried and part.endswith("whiten"):
        theta = tried.theta.clone()
        split(theta)["bands"].mul_(sharpening)
        return replace(tried, theta=theta)
    return tried
