"""All that matching needs of the real images, from one pass over them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from shiftplug import ClassImages, Run
from shiftplug.toolkit import Backbone, normalize, seeded

_BATCHES = 16  # in each step of the pass; the processes share them


class RealImages:
    """Up to `most` images of each class, drawn at random. `read` fills in what is known of them.

    Attributes:
        rows: Which they are, as `data.mixed` counts.
        labels: Their classes.
        features: (images, width) for each backbone.
        covariances: Of the channels of each image's normalised pixels, (images, C, C).
    """

    def __init__(self, data: ClassImages, backbones: Sequence[Backbone], most: int, run: Run) -> None:
        self.data, self.backbones, self.run = data, backbones, run
        starts = torch.tensor([0, *data.counts]).cumsum(0)
        with seeded(run.seed, 0):
            drawn = [
                starts[label] + torch.randperm(count)[:most].sort().values for label, count in enumerate(data.counts)
            ]
        self.rows, self.labels = torch.cat(drawn), torch.repeat_interleave(torch.tensor(list(map(len, drawn))))
        self.features = [torch.zeros(len(self.rows), backbone.width) for backbone in backbones]
        self.covariances = torch.zeros(len(self.rows), data.shape[0], data.shape[0])
        self.state = {f"real_features_{n}": each for n, each in enumerate(self.features)}
        self.state["real_covariances"] = self.covariances
        self._batch = min(backbone.batch_size(data.shape[1:]) for backbone in backbones)
        self.steps = torch.arange(len(self.rows)).split(self._batch * _BATCHES)

    def read(self, later_steps: int) -> None:
        """A resumed run takes what its checkpoint has, and reads only the rest."""
        run = self.run
        for step in range(run.restore(**self.state), len(self.steps)):
            batches = self.steps[step].split(self._batch)
            for own in run.share(len(batches)):
                self._read_batch(batches[own])
            for found in self.state.values():
                found[self.steps[step]] = run.total(found[self.steps[step]])
            run.keep(step + 1, **self.state)
            run.progress(step + 1, len(self.steps) + later_steps)

    def _read_batch(self, places: Tensor) -> None:
        images, _ = self.data.mixed(self.rows[places])
        for backbone, features in zip(self.backbones, self.features, strict=True):
            features[places] = backbone.embed(images).float()
        pixels = normalize(images, self.data.mean, self.data.std).flatten(2)
        pixels = pixels - pixels.mean(2, keepdim=True)
        self.covariances[places] = pixels @ pixels.mT / pixels.shape[2]

    def colours(self) -> Tensor:
        return self.covariances.mean(0)

    def contrast(self) -> Tensor:
        """For each class, the median deviation of the pixels within an image."""
        deviations = self.covariances.diagonal(dim1=1, dim2=2).mean(1).sqrt()
        return torch.stack([own.median() for own in deviations.split(self.labels.bincount().tolist())])
