"""`dc-fast` and `dc-plus`: the loop with the ridge recipe, under each preset."""

import math
from dataclasses import asdict, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from plugin_dc._head import LOGIT_SCALE, head_loss
from plugin_dc._loop import Recipe, check_classes, cosine_decay
from plugin_dc._options import FastOptions, PlusOptions
from plugin_dc._ridge.images import SMALL_SIDE, Inputs, first_images, rms, with_class_contrast
from plugin_dc._ridge.networks import Networks
from plugin_dc._ridge.presets import fast_settings, plus_settings, training_for
from shiftplug import ClassImages, CondensedSet, Run, ShiftplugError
from shiftplug.toolkit import check_options, network_factory, seeded

_LOGIT_SCALE_LR = 0.01
_LABEL_LR = 0.005
_FAINT = 0.1  # the RMS of a blurred start. At full strength it outlasts the run, and the set is nearly a look-alike.


class RidgeRecipe(Recipe):
    """Adam steps the images `synthetic` (classes, n, C, H, W) down `head_loss` and their total variation."""

    def __init__(self, networks: Networks, synthetic: Tensor) -> None:
        self.networks, self.synthetic, self.inputs = networks, synthetic, networks.inputs
        self.settings = settings = networks.settings
        super().__init__(self.inputs.data, networks.run, settings.iterations, settings.image_lr, settings.outer)
        each = synthetic.shape[1] * (4 if self.inputs.as_slots else 1)
        self.labels = torch.eye(len(synthetic)).repeat_interleave(each, dim=0).to(synthetic.device)
        self.log_scale = torch.tensor(math.log(LOGIT_SCALE), device=synthetic.device)
        groups: list[dict[str, Any]] = [
            {"params": [synthetic]},
            {"params": [self.log_scale], "lr": _LOGIT_SCALE_LR},
            {"params": [self.labels], "lr": _LABEL_LR},
        ]
        # The loss is a mean, so a pixel's gradient shrinks as the set grows. Epsilon must stay well below it.
        self.adam = torch.optim.Adam(groups, betas=(0.9, 0.99), eps=1e-12)
        # These keys are in saved checkpoints, so they cannot change.
        learned = {"labels": self.labels, "log_sharpness": self.log_scale} if self.settings.own_training else {}
        self.state: dict[str, Any] = networks.state | learned

    def begin(self, iteration: int) -> tuple[nn.Module, dict[str, Any]]:
        if self.settings.soft_labels:
            self.labels.copy_(self.probabilities())
            self.adam.param_groups[2]["lr"] = cosine_decay(_LABEL_LR, iteration / self.iterations)
        network, self.real = self.networks.draw(iteration, self.synthetic.flatten(0, 1), self.labels)
        return network, {}

    def match(self, network: nn.Module, synthetic: Tensor) -> tuple[Tensor, Tensor]:
        settings, classes = self.settings, len(synthetic)
        images = synthetic.detach().requires_grad_()
        labels = self.labels.detach().requires_grad_(settings.soft_labels)
        log_scale = self.log_scale.detach().requires_grad_(settings.own_training)
        inputs, targets = self.inputs.synthetic(images.flatten(0, 1)), labels
        if settings.flip:
            inputs = torch.stack([inputs, inputs.flip(3)], dim=1).flatten(0, 1)
            targets = labels.repeat_interleave(2, dim=0)

        # Every process fits the last layer to all the features, and takes their gradient back through its own.
        own = self.networks.synthetic_features(network, inputs.unflatten(0, (classes, -1)))
        features = self.run.total(own.detach()).requires_grad_()
        weights = {"untrained": settings.means, "trained": settings.trained, "ridge": settings.ridge}
        loss = head_loss(features, self.real, **weights, labels=targets, logit_scale=log_scale.exp())
        if settings.smooth:
            loss = loss + settings.smooth * variation(images)
        loss.backward()
        self.labels.grad, self.log_scale.grad = labels.grad, log_scale.grad
        gradient = torch.autograd.grad(own, images, features.grad)[0] if own.requires_grad else torch.zeros_like(images)
        gradient = self.run.total(gradient)
        return classes * loss.detach(), gradient if images.grad is None else gradient + images.grad

    def probabilities(self) -> Tensor:
        """The labels (images, classes), which a step may have left slightly negative."""
        return F.normalize(self.labels.clamp(min=0), p=1)


def variation(images: Tensor) -> Tensor:
    """The mean step between neighbouring pixels, down plus across. Rounded at zero, where a sign would be erratic."""
    steps = (images.diff(dim=axis) for axis in (-2, -1) if images.shape[axis] > 1)
    return sum((F.smooth_l1_loss(step, torch.zeros_like(step), beta=0.02) for step in steps), 0 * images.sum())


def dc_fast(data: ClassImages, *, ipc: int, run: Run, **options: Any) -> CondensedSet:
    """Learn `ipc` images a class that teach a last layer to classify the real ones, for the paper's training."""
    return _condense(data, ipc, check_options(FastOptions, options), run)


def dc_plus(data: ClassImages, *, ipc: int, run: Run, **options: Any) -> CondensedSet:
    """As `dc_fast`, but for longer, and for a whitening and a training that the set carries."""
    checked = check_options(PlusOptions, options)
    if run.plain:
        if checked.whiten or checked.soft_labels:
            raise ShiftplugError("this host trains without whitening and soft labels; leave out whiten and soft_labels")
        checked = replace(checked, whiten=False)
    return _condense(data, ipc, checked, run)


def _condense(data: ClassImages, ipc: int, options: FastOptions | PlusOptions, run: Run) -> CondensedSet:
    check_classes(data)
    if options.pack and min(data.shape[1:]) < 2:
        raise ShiftplugError("pack needs images of 2 x 2 pixels or more")
    each = 4 * ipc if options.pack else ipc
    settings = fast_settings(options, each) if isinstance(options, FastOptions) else plus_settings(options, data, each)
    run.if_out_of_memory("lower real_batch, or choose a smaller arch")
    data, fresh = data.to(run.device), network_factory(options.arch, data.shape, len(data))
    with seeded(run.seed, 0):
        inputs = Inputs(data, whiten=settings.whiten, packed=options.pack, as_slots=not settings.own_training)
        first = first_images(inputs, each, settings.init).to(run.device)
        networks = Networks(inputs, fresh, settings, run)
    with seeded(run.seed, 0):
        is_blind = _is_blind_to_scale(fresh(), torch.randn(2, *data.shape))
    if settings.own_training:  # so that the learning rate means the same for every image
        is_blurred = settings.init == "centres" and max(data.shape[1:]) > SMALL_SIDE
        first = first / rms(first) * (_FAINT if is_blurred and is_blind else 1)
    synthetic = run.total(first if 0 in run.share(1) else torch.zeros_like(first))  # k-means may vary by machine

    recipe = RidgeRecipe(networks, synthetic)
    recipe.learn(synthetic, recipe.adam, **recipe.state)

    # If the network cannot see the images' scale, nothing has held it. Networks without norm layers would hardly train.
    with seeded(run.seed, 0):
        if is_blind and settings.own_training:
            synthetic = inputs.with_real_scale(synthetic)
        elif is_blind and settings.iterations:
            synthetic = with_class_contrast(synthetic, data)

    chosen = {name: value for name, value in asdict(settings).items() if hasattr(options, name)}
    record: dict[str, Any] = {"options": chosen}
    record["shows_real_images"] = settings.init == "real"
    if settings.own_training:
        record["training"] = training_for(settings, each * len(data), options.pack)
    images = inputs.stored(synthetic.flatten(0, 1))
    soft_labels = recipe.probabilities() if settings.soft_labels else None
    return recipe.result(images, record, packed=options.pack, whitening=inputs.whitening, soft_labels=soft_labels)


@torch.no_grad()
def _is_blind_to_scale(network: nn.Module, probe: Tensor) -> bool:
    """Whether scaling the input leaves the logits unchanged, as with instance norm."""
    logits = network.eval()(probe)
    return bool((network(2 * probe) - logits).norm() <= 1e-3 * logits.norm())
