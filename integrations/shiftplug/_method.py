"""The base class of adaptation methods, and `adapt`, which builds one by name."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shiftplug._errors import ShiftplugError, brief, whole_number
from shiftplug._files import PathLike
from shiftplug._registry import registry
from shiftplug._runtime import learning, seeded
from shiftplug._tensor_files import read_tensors, write_tensors
from shiftplug.models._classifier import Classifier, describe_model

FORMAT = "shiftplug.method-state"
VERSION = 1


class Method(nn.Module):
    """A classifier that adapts as it predicts. This class keeps the contract; a subclass is its algorithm.

    `self.model` is a frozen copy of the caller's model, in eval mode. A subclass overrides any of `prepare`,
    `classify`, `step` and `describe`. They may draw from the global random generators, which are seeded for
    each batch and restored afterwards. All that a subclass learns must live in parameters, buffers and
    `torch.optim` optimizers held as attributes: those are what is moved, saved and reset.
    """

    _anchor: Tensor

    def __init__(self, model: nn.Module, *, seed: int = 0) -> None:
        super().__init__()
        self.seed = whole_number("seed", seed, least=0)
        self.batches = 0  # adapted on so far
        self.provenance: dict[str, Any] = {
            "method": type(self).__name__,
            "options": {},
            "seed": self.seed,
            "model": describe_model(model),
        }
        with learning():
            try:
                # `weight_norm` and pruning leave a computed weight on the layer, which PyTorch refuses to copy.
                held = (value for layer in model.modules() for value in vars(layer).values())
                computed = {id(t): t.detach().clone() for t in held if isinstance(t, Tensor) and not t.is_leaf}
                own = copy.deepcopy(model, computed)
            except Exception as error:
                raise ShiftplugError(f"a method needs a copy of the model, and that failed: {brief(error)}") from error
            self.model = (own if isinstance(own, Classifier) else Classifier(own)).eval().requires_grad_(False)
            floats = (t for t in chain(model.parameters(), model.buffers()) if t.is_floating_point())
            # An empty tensor that follows `.to()`, and so tells the device and the precision.
            self.register_buffer("_anchor", next(floats, torch.empty(0)).new_empty(0), persistent=False)
        self._shape: tuple[int, ...] = ()  # of one image; empty until `prepare` has run
        self._prepared: set[str] = set()  # the attributes that `prepare` made
        self._initial: dict[str, Tensor] | None = None

    # What a subclass overrides.

    def prepare(self, shape: tuple[int, int, int]) -> None:
        """Create what is learned, for images of `shape` (C, H, W). Runs before the first batch and after a reset."""

    def classify(self, images: Tensor) -> Tensor:
        """The logits of a batch, with no change of state."""
        return self.model(images)

    def step(self, images: Tensor) -> Tensor:
        """Predict a batch, learn from it, and return the prediction."""
        return self.classify(images)

    def describe(self, images: Tensor) -> dict[str, Any]:
        """What `inspect` returns, with no change of state."""
        return {}

    # What a host calls.

    def forward(self, images: Tensor) -> Tensor:
        """Predict a float NCHW batch on the [0, 1] scale, then adapt to it."""
        with self._working_on(images) as batch:
            logits = self.step(batch).detach()
            self.batches += 1
        return logits

    def predict(self, images: Tensor) -> Tensor:
        """The logits that the next call would return, without adapting."""
        with self._working_on(images) as batch, torch.no_grad():
            return self.classify(batch)

    def inspect(self, images: Tensor) -> dict[str, Any]:
        """What a plot needs, such as the prompted images, without adapting."""
        with self._working_on(images) as batch, torch.no_grad():
            return self.describe(batch)

    def reset(self) -> None:
        """Forget every batch."""
        if self._initial is not None:
            self.load_state_dict(self._initial)

    def save(self, path: PathLike) -> None:
        """Write all that has been learned. Weights that are still the model's own are left out."""
        state = {key: value.cpu() for key, value in self.state_dict().items()}
        initial = state if self._initial is None else self._initial
        learned = {key: value for key, value in state.items() if not (key in initial and value.equal(initial[key]))}
        learned["position"] = state["position"]
        write_tensors(path, FORMAT, VERSION, learned, {"provenance": self.provenance})

    @classmethod
    def load(cls, path: PathLike, model: nn.Module, /, **options: Any) -> "Method":
        """Continue from a file that `save` wrote, on the model that the method began with.

        `options` replace the saved ones. A method that is not registered is loaded through its own class.
        """
        with read_tensors(path, FORMAT, VERSION, ["provenance"]) as (learned, fields):
            saved = fields["provenance"]
            _check_same_model(saved["model"], describe_model(model))
            owner = saved.get("owner", "").partition(" ")[0]
            build = partial(adapt, f"{owner}:{saved['method']}".lstrip(":")) if cls is Method else cls
            method = build(model, seed=saved["seed"], **saved["options"] | options)
            method.load_state_dict(method.state_dict() | learned)
        return method

    def train(self, mode: bool = True) -> Self:
        """Changes nothing inside: a host's `.eval()` must not stop adaptation, nor `.train()` start dropout."""
        self.training = mode
        return self

    # The contract.

    @contextmanager
    def _working_on(self, images: Tensor) -> Iterator[Tensor]:
        with learning():
            batch, first = self._checked(images), not self._shape
            try:
                if first:
                    self._restart(tuple(batch.shape[1:]))
                with seeded(self.seed, 1, self.batches, device=batch.device):
                    yield batch
            finally:
                if first and self.batches == 0:  # only a batch that was learned from fixes the shape
                    self._restart(())

    def _checked(self, images: Tensor) -> Tensor:
        if not (isinstance(images, Tensor) and images.is_floating_point() and images.ndim == 4 and images.numel()):
            got = f"{images.dtype} {tuple(images.shape)}" if isinstance(images, Tensor) else type(images).__name__
            raise ShiftplugError(f"a batch must be a non-empty float NCHW tensor on the [0, 1] scale, not {got}")
        if self._shape and images.shape[1] != self._shape[0]:
            raise ShiftplugError(f"the batch has {images.shape[1]} channels; earlier ones had {self._shape[0]}")
        # A copy: a tensor made in inference mode cannot join a graph.
        batch = images.detach().to(self._anchor, copy=True)
        if not torch.stack(batch.aminmax()).isfinite().all():  # one pass, and NaN carries through it
            raise ShiftplugError("the batch holds NaN or infinity; nothing was learned from it")
        return batch

    def _restart(self, shape: tuple[int, ...]) -> None:
        """Drop what `prepare` made, and make it anew if there is a shape."""
        if self._initial is None:  # not in `__init__`: a subclass's is still to run then
            self._initial = {key: value.to("cpu", copy=True) for key, value in self.state_dict().items()}
        for name in self._prepared:
            delattr(self, name)
        self._shape, self._prepared = shape, set()
        if shape:
            before = set(dir(self))
            try:
                with seeded(self.seed, 0, device=self._anchor.device):
                    self.prepare((shape[0], shape[1], shape[2]))
            finally:
                self._prepared = set(dir(self)) - before
            self.to(self._anchor)

    def _optimizers(self) -> dict[str, Optimizer]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Optimizer)}

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        with learning():
            super()._apply(fn, recurse)
            for optimizer in self._optimizers().values():  # loading casts its state to match the parameters
                optimizer.load_state_dict(optimizer.state_dict())
        return self

    def _save_to_state_dict(self, destination: dict[str, Tensor], prefix: str, keep_vars: bool) -> None:
        """Tensors only, so that safetensors and `weights_only=True` can hold the state."""
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[f"{prefix}position"] = torch.tensor([self.seed, self.batches, *self._shape])
        for name, optimizer in self._optimizers().items():
            for index, state in optimizer.state_dict()["state"].items():
                for key, value in state.items():
                    destination[f"{prefix}{name}.{index}.{key}"] = torch.as_tensor(value)

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *rest: Any) -> None:
        if f"{prefix}position" not in state_dict:
            raise ShiftplugError("this is not the state of a method; a model's weights go to load_model")
        seed, batches, *shape = state_dict.pop(f"{prefix}position").tolist()
        with learning():
            self._restart(())
            self.seed, self.batches = seed, batches
            self._restart(tuple(shape))
            for name, optimizer in self._optimizers().items():
                state: dict[int, dict[str, Tensor]] = {}
                for saved in [key for key in state_dict if key.startswith(f"{prefix}{name}.")]:
                    index, key = saved.split(".")[-2:]
                    state.setdefault(int(index), {})[key] = state_dict.pop(saved).clone()
                optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
        super()._load_from_state_dict(state_dict, prefix, *rest)


def _check_same_model(saved: dict[str, Any], given: dict[str, Any]) -> None:
    if saved["sha256"] != given["sha256"]:
        raise ShiftplugError(f"it was learned on other weights, those of {saved.get('checkpoint') or saved['spec']}")
    for name in ("mean", "std"):
        if (then := saved["preprocessing"][name]) != list(given["preprocessing"][name]):
            raise ShiftplugError(f"it was learned with the {name} {then}, and this model has another")


def is_method(thing: object) -> bool:
    """A plugin may keep the contract without the base class."""
    return isinstance(thing, nn.Module) and hasattr(thing, "reset") and hasattr(thing, "predict")


def adapt(name: str, model: nn.Module, /, *, seed: int = 0, **options: Any) -> Method:
    """Wrap a copy of `model` in the registered method `name`. Further keywords are the method's options."""
    entry = registry().select("method", name)
    values = entry.check(options)
    seed = whole_number("seed", seed, least=0)
    factory = entry.load()
    with learning(), seeded(seed):
        method = factory(model, seed=seed, **values)
    if not is_method(method):
        raise ShiftplugError(f"{entry.full_name} did not return an nn.Module with reset() and predict()")
    described = method.provenance["model"] if isinstance(method, Method) else describe_model(model)
    record = {"method": entry.name, "owner": f"{entry.owner} {entry.version}", "options": values, "seed": seed}
    method.provenance = record | {"model": described}
    return method
