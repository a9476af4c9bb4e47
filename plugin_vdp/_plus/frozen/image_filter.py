"""The prompts of the domains of one image shape, and the choice among them for each image on its own."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from plugin_vdp._plus.dense.views import views_of
from plugin_vdp._plus.frozen.parts import parts_of
from plugin_vdp._plus.frozen.tables import MIN_SCAN_VALUES, Tables, map_in_chunks
from plugin_vdp._plus.frozen.waves import Waves
from plugin_vdp._plus.learning.stages import Domain
from plugin_vdp._plus.routing.mixture import fit, gaussians, outlier_limits, probation_penalty
from plugin_vdp._plus.routing.signature import signatures_from, wave_weights


class Router(Tables):
    """Gives the place of each image's domain in the list, or the place after the last if it fits none.

    No domain is favoured for having been the latest: the next image may be from any of them.
    """

    weights: Tensor
    mean: Tensor
    variance: Tensor
    limits: Tensor
    penalty: Tensor

    def __init__(self, domains: Sequence[Domain], waves: Waves, like: Tensor) -> None:
        mean, variance, sizes = gaussians([domain.members for domain in domains])
        weights = waves.arranged(wave_weights(like.shape[2:], like.device).movedim(2, 0)).flatten(1).T
        super().__init__(
            weights=weights / weights.sum(0).clamp(min=1e-6),
            mean=mean,
            variance=variance,
            limits=outlier_limits(torch.zeros_like(sizes)),
            penalty=probation_penalty(sizes, sizes.new_tensor([domain.share for domain in domains])),
        )
        self.waves = waves

    def forward(self, images: Tensor) -> Tensor:
        waves = self.waves(images).flatten(2)
        signatures = signatures_from(images, (waves * waves) @ self.weights)
        surprise, outside = fit(signatures, self.mean, self.variance, self.limits)
        places = (surprise + self.penalty).masked_fill(outside, 1e9).argmin(1)
        return places.masked_fill(outside.all(1), self.mean.shape[0])


class WhereNeeded(Tables):
    """Runs `part` for the images whose domain has it. A batch with none of them costs nothing."""

    needs: Tensor
    own_places: Tensor

    def __init__(self, part: nn.Module, needs: Tensor) -> None:
        super().__init__(needs=needs, own_places=(needs.cumsum(0) - 1).clamp(min=0))
        self.part = part

    def forward(self, images: Tensor, places: Tensor) -> Tensor:
        needs, places = self.needs.index_select(0, places), self.own_places.index_select(0, places)
        if torch.compiler.is_compiling():
            return torch.cond(needs.any(), self._on_all, _on_none, (images, places, needs))
        return images.index_put((needs,), self.part(images[needs], places[needs])) if needs.any() else images

    def _on_all(self, images: Tensor, places: Tensor, needs: Tensor) -> Tensor:
        """A graph has no shapes that depend on values. The blend is exact, and faster than ONNX Runtime's Where."""
        if images.shape[1:].numel() >= MIN_SCAN_VALUES:  # it has just one image
            return self.part(images, places)
        share = needs.float().view(-1, 1, 1, 1)
        return images * (1 - share) + self.part(images, places) * share


def _on_none(images: Tensor, places: Tensor, needs: Tensor) -> Tensor:
    return images.clone()  # a branch may not return its input


class ImageFilter(nn.Module):
    """Gives the prompted images, and the place of each one's domain. If not `routed`, it has just one domain.

    Its tables are for images of `shape`. Where the domains hold views of another size, the router is shown views.
    """

    def __init__(self, domains: Sequence[Domain], shape: Sequence[int], *, routed: bool) -> None:
        super().__init__()
        view = domains[0].members.images
        like, self.view = view.new_empty(0, *shape), view.shape[2:]
        waves = Waves(shape, like.device)
        view_waves = waves if like.shape[2:] == self.view else Waves(view.shape[1:], like.device)
        self.router = Router(domains, view_waves, view) if routed else None
        self.parts = nn.ModuleList(
            WhereNeeded(part, like.new_tensor([*needs, False]).bool()) if routed else part
            for part, needs in parts_of([domain.prompt for domain in domains], waves, like)
        )

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        return map_in_chunks(self._filtered, images)

    def places(self, images: Tensor) -> Tensor:
        if self.router is None:
            return images.new_zeros(images.shape[0], dtype=torch.long)
        return self.router(views_of(images, self.view))

    def _filtered(self, images: Tensor) -> tuple[Tensor, Tensor]:
        places = self.places(images)
        for part in self.parts:
            images = part(images, places)
        return images if self.parts else images.clone(), places  # a loop may not return its input
