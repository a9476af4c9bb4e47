"""The base class of adaptation methods, and `adapt`, which builds one by name."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from contextvars import ContextVar
from typing import Any, Self, cast

import torch
from torch import Tensor, nn

from shiftplug._adaptation.calls import CheckedCalls
from shiftplug._adaptation.camera_frames import as_batch, in_frame
from shiftplug._adaptation.freezing.module import Frozen, check_hook, plain_copy
from shiftplug._adaptation.model_copy import frozen_copy, output_form
from shiftplug._adaptation.state import Calibration, shareable
from shiftplug._core.errors import ShiftplugError, Unsuitable, whole_number
from shiftplug._core.files import PathLike
from shiftplug._core.plugins.options import list_options
from shiftplug._core.plugins.registry import registry
from shiftplug._core.provenance import ModelRecord
from shiftplug._core.random_state import seeded
from shiftplug._core.runtime import gradients_enabled, without_autocast
from shiftplug._core.tensor_files import read_tensors, write_tensors
from shiftplug._models.classifier import describe_model, with_task
from shiftplug._models.copying import copy_model
from shiftplug._models.norm_layers import uses_batch_statistics
from shiftplug._models.outputs import OutputForm
from shiftplug._models.tasks import CLASSIFICATION, Task, detached, task_named, task_of_output

FORMAT = "shiftplug.method-state"
VERSION = 1

# What `load` has read, for `register_constant`. A plugin's factory stands between the two, and passes nothing on.
_loaded_tensors: ContextVar[Mapping[str, Tensor]] = ContextVar("loaded_tensors")


class Method(CheckedCalls):
    """A model that adapts as it predicts. A subclass overrides the hooks, and the contract is kept for it.

    A subclass declares what it learns as any module does: parameters, buffers, submodules, and optimizers or
    schedulers held as attributes. Those are moved, saved and reset. Plain attributes are not saved.

    Two class keywords describe it. `tasks` names those that it serves; the default is `("classification",)`.
    `seed_globals=False` says that it draws only from `self.generator`, so the global generators need no seeding.

    Args:
        model: Takes float images (N, C, H, W) on the [0, 1] scale, and returns logits (N, classes). It is copied.
        seed: The same seed and batches give the same logits.

    Attributes:
        model: The frozen copy, in eval mode. It also has `count_classes(shape)`, `features(images)` and
            `features_and_logits(images)`. From `prepare` on, it has a `task`, and gives one logit for each class,
            even if the model has a single output or ends in a softmax. The caller gets the model's own form back.
        generator: With `seed_globals=False`, a CPU `torch.Generator` that is seeded for each batch.
        batches: How many batches it has adapted on.
        provenance: The method, its options, its seed and its model, for the record of a result.
        loaded_from: The provenance of the file that `load` read, until the method has adapted on another batch.

    Example:
        >>> class RemoveBias(shiftplug.Method, seed_globals=False):
        ...     def prepare(self, shape):
        ...         self.register_buffer("bias", torch.zeros(self.model.count_classes(shape)))
        ...
        ...     def classify(self, images):
        ...         return self.model(images) - self.bias
        ...
        ...     def step(self, images):
        ...         logits = self.classify(images)
        ...         self.bias += 0.1 * logits.mean(0)
        ...         return logits
        >>> method = RemoveBias(model)
        >>> method(images).shape, method.batches
        (torch.Size([12, 3]), 1)
    """

    generator: torch.Generator

    def __init_subclass__(
        cls, *, seed_globals: bool = True, tasks: Sequence[str] = ("classification",), **keywords: Any
    ) -> None:
        """Neither is inherited: a subclass's own code may draw from the global generators, or suit just one task."""
        super().__init_subclass__(**keywords)
        cls._served_tasks = tuple(task_named(name).name for name in ([tasks] if isinstance(tasks, str) else tasks))
        cls._seeds_globals = seed_globals
        if not seed_globals:
            cls.generator = torch.default_generator  # until a call sets its own

    def __init__(self, model: nn.Module, *, seed: int = 0) -> None:
        seed, record = whole_number("seed", seed, least=0), describe_model(model)
        with gradients_enabled():
            super().__init__(frozen_copy(model), seed)
        self.provenance = {"method": type(self).__name__, "options": {}, "seed": seed, "model": record}

    # What a subclass overrides.

    def prepare(self, shape: tuple[int, int, int]) -> None:
        """Create what is learned, for images of `shape` (C, H, W).

        It runs before the first batch. A reset removes what it made, and it then runs again.
        """

    def classify(self, images: Tensor) -> Any:
        """Return the logits (N, classes) of `images` (N, C, H, W), and change no state."""
        return self.model(images)

    def step(self, images: Tensor) -> Any:
        """Predict `images` (N, C, H, W), learn from them, and return the logits. Gradients are enabled."""
        return self.classify(images)

    def describe(self, images: Tensor) -> dict[str, Any]:
        """Return what `inspect` gives for `images`, and change no state."""
        return {}

    def build_frozen(self) -> nn.Module:
        """Return a module that does what `classify` does, for each image on its own, and change no state.

        It may hold the method's own parts: `freeze` copies it, and fixes its BatchNorm layers. An override that has
        the keyword `domain` or `prompt_only` is given that of `freeze`.
        """
        return self.model

    def learn_for_live(self, images: Tensor) -> None:
        """Learn from `images`, in place of `step`, for `Live`. Override it if that needs no prediction."""
        if type(self).step is not Method.step:
            self.step(images)

    def copy_for_live(self, earlier: Self | None) -> Self:
        """Return a copy whose `predict` answers for `Live`, while this method goes on learning in another thread.

        `earlier` is the copy that is answering now. An override may update that one, in one assignment, and return it.
        """
        if earlier is not None and type(self).step is Method.step:  # it learns nothing
            return earlier
        return cast(Self, copy_model(self, "Live", shared=[self._initial, self._calibrations]))

    def without_frames(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return `state`, a copy of the `state_dict()`, with no image of the stream in it. `save` writes that."""
        return state

    def register_constant(self, name: str, compute: Callable[[], Tensor]) -> None:
        """In `__init__`, declare the buffer `name` for something that is measured once, such as a calibration.

        `reset` leaves it, `save` always writes it, and `.half()` leaves it in float32. `compute` gives its value,
        unless `load` finds one in the file.
        """
        saved = _loaded_tensors.get({}).get(name)
        with gradients_enabled():
            self.register_buffer(name, (compute() if saved is None else saved).to(self._anchor.device, copy=True))
        self._constant_names.add(name)

    def register_calibration(self, name: str, clean: Any, count: int, compute: Callable[[Tensor], Tensor]) -> bool:
        """Declare the constant `name`: `compute` of up to `count` of `clean`, the images of the option `calibrate`.

        They have the model's size. For a classifier without one, it is computed again at the size of the stream.
        It returns False if `load` found the constant in the file, so that the images were not read.
        Tables mark the run, as they do any in which `provenance["calibrated"]` is set.
        """
        self.provenance["calibrated"] = True
        calibration = Calibration(clean, count, compute)
        self.register_constant(name, lambda: self._calibrations.setdefault(name, calibration).measure(self))
        return name in self._calibrations

    # What a host calls.

    def forward(self, images: Any, *, bgr: bool | None = None) -> Any:
        """Return the logits (N, classes) of float `images` (N, C, H, W) on the [0, 1] scale, then adapt to them.

        `images` may also be a camera's frame: an array of HWC bytes, of any size, or an NHWC array of several. `bgr`
        must then say whether it has OpenCV's order of colours. Boxes come back in the frame's own pixels.
        """
        given = as_batch(images, self.model, bgr)
        with self._adapting_on(given) as batch:
            return in_frame(self._in_models_form(detached(self.step(batch))), images, given)

    def predict(self, images: Any, *, bgr: bool | None = None) -> Any:
        """Return the logits that calling the method with `images` and `bgr` would, without adapting."""
        given = as_batch(images, self.model, bgr)
        with self._working_on(given) as batch, torch.no_grad():
            return in_frame(self._in_models_form(self.classify(batch)), images, given)

    def inspect(self, images: Tensor) -> dict[str, Any]:
        """Return what a plot of `images` needs, such as "prompted", the images under the prompt, without adapting."""
        with self._working_on(images) as batch, torch.no_grad():
            return self.describe(batch)

    def freeze(self, *, domain: int | None = None, prompt_only: bool = False) -> nn.Module:
        """Copy what has been learned so far into a plain module, which learns no more and can be exported.

        BatchNorm layers that used the batch's statistics are fixed at those of the latest images, so a prediction
        does not depend on its batch. Before the first batch, the module is the model as it is.

        Args:
            domain: For a method that has domains: treat every image as of the one with this number.
            prompt_only: For a method that has a prompt: leave out the model, and give the prompted images.

        Returns:
            A module from float images (N, C, H, W) on the [0, 1] scale to what the model itself would return.

        Example:
            >>> method = shiftplug.adapt("norm", model)
            >>> logits = method(images)
            >>> method.freeze()(images[:1]).allclose(logits[:1], atol=1e-4)
            True
        """
        given = {"domain": domain} if domain is not None else {}
        given |= {"prompt_only": True} if prompt_only else {}
        check_hook(type(self), Method, self.provenance["method"], given)
        with self._call_lock, gradients_enabled(), torch.no_grad(), without_autocast(self._anchor.device):
            if self._shape or type(self).prepare is Method.prepare:
                with self._seeded_for(1, self.batches):
                    module = self.build_frozen(**given)
            elif domain is not None:
                raise ShiftplugError(f"it has met no images, and so has no domain {domain!r}; adapt it first")
            else:
                module = nn.Identity() if prompt_only else self.model
            module = plain_copy(module, self._latest_statistics(), adapted=self.batches > 0)
            frozen = Frozen(module, OutputForm() if prompt_only else output_form(self))
            return frozen.to(self._anchor.dtype) if self._trains_in_half_precision() else frozen

    def reset(self) -> None:
        """Forget every batch."""
        with self._call_lock:
            if self._initial is not None:
                self.load_state_dict(self._initial | {name: self.get_buffer(name) for name in self._constant_names})
            self.loaded_from = None

    def save(self, path: PathLike) -> None:
        """Write what has been learned to the file `path`, with no frames, and none of the model's own weights."""
        with self._call_lock:
            if any(calibration.size is None for calibration in self._calibrations.values()):
                raise ShiftplugError("the images of calibrate wait for the stream's size; adapt on a batch, then save")
            learned = self.without_frames(self._learned_tensors())
        write_tensors(path, FORMAT, VERSION, learned, {"provenance": shareable(self.provenance)})

    @classmethod
    def load(cls, path: PathLike, model: nn.Module, /, **options: Any) -> "Method":
        """Return the method that `save` wrote to `path`. `model` must be the one that it began with.

        `options` replace the saved ones; a method that learns from labels takes none. A method that is not registered
        is loaded through its own class.
        """
        with read_tensors(path, FORMAT, VERSION, ["provenance"]) as (learned, fields):
            saved = fields["provenance"]
            _check_same_model(saved["model"], describe_model(model, saved["model"]))
            if options and "labelled_hashes" in learned:
                raise ShiftplugError(
                    f"it has what was learned from its labels, which {' and '.join(options)} would not change; leave "
                    "out the options, or learn afresh without the state"
                )
            owner = saved.get("owner", "").partition(" ")[0]
            arguments = model, saved["seed"], saved["options"] | options, learned
            name = f"{owner}:{saved['method']}".lstrip(":")
            method = _build_registered(name, *arguments) if cls is Method else _build(cls, *arguments)
            method.load_state_dict(method.state_dict() | learned)
        replaced = {key: value for key, value in method.provenance.get("nondefault", {}).items() if key in options}
        kept = {key: value for key, value in saved.get("nondefault", {}).items() if key not in options}
        method.provenance["nondefault"], method.loaded_from = kept | replaced, saved
        method.provenance |= _calibrated(saved)
        return method

    def _resume_from_file(self, path: PathLike) -> None:
        """Go on from the file, in place. It must be of this very method, since it will be written over."""
        with read_tensors(path, FORMAT, VERSION, ["provenance"]) as (learned, fields):
            saved, own = fields["provenance"], shareable(self.provenance)
            _check_same_model(saved["model"], own["model"])
            then, now = ((each["method"], each.get("nondefault", {})) for each in (saved, own))
            labels = getattr(self, "labelled_hashes", None)
            if then != now or not (labels is None or labels.cpu().equal(learned["labelled_hashes"])):
                what = f"{then[0]} with {then[1] or 'its defaults'}" if then != now else "other labels"
                raise ShiftplugError(f"it was saved from {what}; name a new file, or go on from it with Method.load")
            self.reset()
            # The hashes are of the frames alone, so what it has just learned stands: a label may have been corrected.
            constants = {name: self.get_buffer(name) for name in self._constant_names if labels is not None}
            self.load_state_dict(self.state_dict() | learned | constants)
        self.loaded_from = saved

    @property
    def needs_shuffled_batches(self) -> bool:
        """Whether it takes a batch for a mix of the classes, and so harms a video. A subclass may set it."""
        return self.model.task in (None, CLASSIFICATION) and any(map(uses_batch_statistics, self.modules()))

    def train(self, mode: bool = True) -> Self:
        """Note `mode`, and nothing more: a host's `.eval()` must not stop adaptation, nor `.train()` start dropout."""
        self.training = mode
        return self


def class_scores(method: nn.Module, output: Tensor) -> Tensor:
    """A method's `output` with a column for each class, so that its argmax is the prediction of a binary model too."""
    return OutputForm(output_form(method).ending, binary=True).to_logits(output) if output.shape[1] == 1 else output


def class_logits(method: nn.Module, scores: Tensor) -> Tensor:
    """`class_scores` as logits, even if the model gives probabilities."""
    form = output_form(method)
    return scores if form.binary or form.ending == "logits" else OutputForm("softmax").to_logits(scores)


def task_of(method: nn.Module, output: Any) -> Task:
    """Find the task of a method's output, even if the method has no model that knows it.

    Args:
        method: A method, such as `self` inside one.
        output: What it, or its model, has returned.

    Returns:
        The `Task` that can read that output.

    Example:
        >>> method = shiftplug.adapt("source", model)
        >>> task_of(method, method(images)).name
        'classification'
    """
    known = getattr(getattr(method, "model", None), "task", None)
    return known if isinstance(known, Task) else task_of_output(output)


def require_labels(method: Any, images: Tensor) -> None:
    """A method that waits for labels refuses a batch in its own words. This gives it one before any work."""
    if hasattr(method, "labelled_hashes") and not len(method.labelled_hashes):
        try:
            method(images.to(method.labelled_hashes.device))
        except ShiftplugError as error:
            raise Unsuitable(str(error)) from error


def served_tasks(factory: object) -> tuple[str, ...]:
    """Those of a method, or of its class."""
    return getattr(factory, "_served_tasks", (CLASSIFICATION.name,))


def _check_same_model(saved: ModelRecord, given: ModelRecord) -> None:
    if saved["sha256"] != given["sha256"]:
        source, which = saved.get("checkpoint") or saved["spec"], saved.get("weights")
        advice = f"; give that with --weights {which}" if which else ""
        raise ShiftplugError(f"it was learned on other weights, those of {source}{advice}")
    if saved["spec"] == "OptimizedModule":  # older records of a compiled model did not see its mean and std
        return
    for name in ("mean", "std"):
        if (then := saved["preprocessing"][name]) != list(given["preprocessing"][name]):
            raise ShiftplugError(f"it was learned with the {name} {then}, and this model has another")


def is_method(thing: object) -> bool:
    """A plugin may keep the contract without the base class."""
    return isinstance(thing, nn.Module) and hasattr(thing, "reset") and hasattr(thing, "predict")


def adapt(name: str, model: nn.Module, /, *, seed: int = 0, **options: Any) -> Method:
    """Wrap a copy of `model` in a registered method. Calling the result on a batch predicts it, and adapts.

    Args:
        name: A method's name, or "distribution:name". `shiftplug plugins` lists them.
        model: Takes float images (N, C, H, W) on the [0, 1] scale, and returns logits (N, classes), a map of them,
            or boxes.
        seed: The same seed and batches give the same logits.
        **options: The method's own. An unknown one is refused, with the valid names. Also `task`, which is
            "classification", "segmentation" or "detection"; left out, it is recognised from the model's output.

    Returns:
        A `Method` on the model's device.

    Example:
        >>> method = shiftplug.adapt("tent", model, lr=1e-3)
        >>> method(images).shape
        torch.Size([12, 3])
    """
    return _build_registered(name, model, seed, options, {})


def _build_registered(
    name: str, model: nn.Module, seed: int, options: dict[str, Any], loaded: Mapping[str, Tensor]
) -> Method:
    entry = registry().select("method", name)
    if "task" not in list_options(entry.options) and (task := options.pop("task", None)) is not None:
        model = with_task(model, task) if isinstance(model, nn.Module) else model  # anything else is refused below
    values, seed, factory = entry.check(options), whole_number("seed", seed, least=0), entry.load()
    with gradients_enabled(), seeded(seed) if getattr(factory, "_seeds_globals", True) else nullcontext():
        method = _build(factory, model, seed, values, loaded)
    if not is_method(method):
        raise ShiftplugError(f"{entry.full_name} did not return an nn.Module with reset() and predict()")
    described = method.provenance["model"] if isinstance(method, Method) else describe_model(model)
    record = {"method": entry.name, "owner": f"{entry.owner} {entry.version}", "options": values, "seed": seed}
    record |= {"nondefault": entry.nondefault(options), "model": described}
    method.provenance = record | _calibrated(getattr(method, "provenance", {}))
    return method


def _calibrated(provenance: Mapping[str, Any]) -> dict[str, Any]:
    return {"calibrated": True} if provenance.get("calibrated") else {}


def _build(factory: Any, model: nn.Module, seed: int, options: dict[str, Any], loaded: Mapping[str, Tensor]) -> Method:
    token = _loaded_tensors.set(loaded)
    try:
        return factory(model, seed=seed, **options)
    finally:
        _loaded_tensors.reset(token)
