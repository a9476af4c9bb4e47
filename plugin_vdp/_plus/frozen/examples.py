"""A made-up image for each domain: a state holds no frames, and the check of a file must reach every prompt."""

from collections.abc import Sequence

import torch
from torch import Tensor

from plugin_vdp._plus.dense.views import views_of
from plugin_vdp._plus.learning.stages import Domain
from plugin_vdp._plus.prompt.spectrum import band_means, dct, frequencies, inverse_dct
from plugin_vdp._plus.routing.mixture import fit, gaussians, outlier_limits, probation_penalty
from plugin_vdp._plus.routing.signature import signatures_from, wave_weights

_STEPS, _LR = 400, 0.1
_NEAR = 2.0  # standard deviations, in each feature
_LEAD = 1.0  # in surprise, over every other domain, so that rounding cannot change the route


def examples(domains: Sequence[Domain], shape: Sequence[int]) -> list[Tensor]:
    """For each of `domains` that changes an answer, an image of `shape` whose view the frozen router sends there."""
    found = []
    for place, domain in enumerate(domains):
        if domain.prompt.changes_images or len(domain.statistics):
            view = _routed_to(place, domains)
            frame = views_of(view, shape[1:]).clone()
            seen = views_of(torch.arange(frame[0, 0].numel()).view(1, 1, *shape[1:]), view.shape[2:])
            frame.flatten(2)[..., seen.flatten()] = view.flatten(2)
            found.append(frame[0])
    return found


@torch.enable_grad()
def _routed_to(place: int, domains: Sequence[Domain]) -> Tensor:
    """Gradient descent on noise, towards the mean signature of that domain, and away from the likeliest other."""
    mean, variance, sizes = (each.cpu() for each in gaussians([domain.members for domain in domains]))
    limits, penalty = outlier_limits(0 * sizes), probation_penalty(sizes, torch.tensor([d.share for d in domains]))
    channels, height, width = domains[place].members.images.shape[1:]
    noise = torch.randn(1, channels, height, width, generator=torch.Generator().manual_seed(0))
    weights, falloff = wave_weights(noise.shape[2:], noise.device), frequencies(noise)[2] + 1 / max(height, width)
    gains, offset, pixels = torch.zeros(weights.shape[2], channels), torch.zeros(channels), torch.zeros_like(noise)
    adam = torch.optim.Adam([each.requires_grad_() for each in (gains, offset, pixels)], _LR)
    clipped = slice(2 * channels - 1, 2 * channels + 1)  # the features that count black and white pixels

    for _ in range(_STEPS):
        detail = inverse_dct((noise + dct(pixels)) * (weights @ gains).movedim(2, 0).exp() / (40 * falloff))
        raw = detail + (mean[place, :channels] / 3 + offset / 10)[:, None, None]
        image = raw.clamp(0, 1)
        signature = signatures_from(image, band_means(dct(image).square(), weights))
        # A count has no gradient, so it borrows that of a soft count.
        beyond = torch.stack([-raw, raw - 1]).flatten(1) / (detail.detach().std() / 10 + 1e-4)
        soft = 2 * (beyond.sigmoid().mean(1) + 1e-4).sqrt()
        signature[:, clipped] += soft - soft.detach()

        errors = (signature[0] - mean[place]).square() / variance[place]
        (surprise,), (outside,) = fit(signature, mean, variance, limits)
        outside[place] = True
        lead = (surprise + penalty).masked_fill(outside, 1e9).min() - (surprise + penalty)[place]
        if errors.max() < _NEAR**2 and lead > _LEAD:
            break
        adam.zero_grad()
        (errors.sum() + 4 * (2 * _LEAD - lead).relu()).backward()
        adam.step()
    return image.detach()
