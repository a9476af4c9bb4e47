"""What the pictures of a run show: a prompt, or the predictions for a frame."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from shiftplug._adaptation.evaluation.protocols import Frame, Segment
from shiftplug._adaptation.evaluation.stream import Stream
from shiftplug._adaptation.inference import inspect
from shiftplug._adaptation.method import Method
from shiftplug._data.annotations import IGNORED
from shiftplug._models.outputs import OutputForm
from shiftplug._models.tasks import CLASSIFICATION
from shiftplug._reports.plots.image_plots import MOST_DOMAINS, FramePreview, PromptPreview, shrunk


def preview_prompt(method: Method, images: Tensor) -> PromptPreview:
    """Of a batch's first image. The backbone sees the whole batch, since it may use its statistics."""
    details = method.inspect(images)
    prompted, summary = details["prompted"], details.get("summary", "")
    pair = torch.stack([images[0].float().cpu(), prompted[0].float().cpu()])
    if method.model.task not in (None, CLASSIFICATION):
        return PromptPreview(shrunk(pair), None, summary)
    with torch.no_grad():
        form = method.model.output_form or OutputForm()
        logits = [method.model(images.to(prompted))[0], form.to_logits(method.predict(images))[0]]
    return PromptPreview(pair, torch.stack(logits).float().softmax(dim=1).cpu(), summary, method.model.classes)


class FrameAlbum:
    """One frame of each domain, with its truth, the prediction of the unadapted `model`, and each method's."""

    def __init__(self, stream: Stream, model: nn.Module) -> None:
        self.stream, self.model = stream, model
        self.frames: dict[str, FramePreview] = {}

    def add(self, label: str, method: Method, at: Frame, images: Tensor, output: Any, prompted: Tensor | None) -> None:
        """Of the first of `images`, which are on the CPU. `output` is the one that was scored."""
        domain, row = at
        if domain.name not in self.frames and len(self.frames) == MOST_DOMAINS:
            return
        scoring: Any = domain.scoring
        target = domain.target(row)

        def scored(output: Any) -> tuple[Any, float | None]:
            found = scoring.prediction(output[0], images.shape[2:], target)
            return found, scoring.main([scoring.tally(found, target)])

        if domain.name not in self.frames:
            metric = next(iter(scoring.figures([scoring.tally(scored(output)[0], target)]).overall))
            names = scoring.class_map.names
            truth = target.where(target >= min(names), IGNORED) if isinstance(target, Tensor) else target
            frame = FramePreview(shrunk(images[:1])[0], truth, names, metric)
            with torch.no_grad():
                frame.add("source", *scored(self.stream.output(method, images[:1], instead=self.model)))
            self.frames[domain.name] = frame
        self.frames[domain.name].add(label, *scored(output), prompted)


@dataclass
class RunPictures:
    """Watches one run, and adds to the pictures that are wanted of it."""

    label: str
    method: Method
    prompts: dict[str, PromptPreview] | None
    album: FrameAlbum | None
    prompted: Tensor | None = None  # the first image of the batch, for the album

    def before(self, segment: Segment, images: Tensor) -> None:
        """A batch that is about to be predicted, on the method's device."""
        if self.prompts is not None:
            self.prompts[segment.name] = preview_prompt(self.method, images)
        if self.album is not None:
            prompted = inspect(self.method, images).get("prompted")
            self.prompted = None if prompted is None else shrunk(prompted[:1].float().cpu())[0]

    def after(self, at: Frame, images: Tensor, output: Any) -> None:
        """The same on the CPU, with its first frame, and the output that was scored."""
        if self.album is not None:
            self.album.add(self.label, self.method, at, images, output, self.prompted)
