"""Orders in which the classes are not mixed evenly. Each draws from the global generator."""

from dataclasses import replace

import numpy as np
import torch

from shiftplug._adaptation.evaluation.segments import StreamDomain

_MOST_SLOTS = 100


def by_class(domain: StreamDomain) -> StreamDomain:
    """Each class in one unbroken run, and the runs in random order."""
    labels = domain.data.labels[domain.rows]
    ranks = torch.randperm(int(labels.max()) + 1)[labels]
    return replace(domain, rows=domain.rows[ranks.argsort(stable=True)])


def by_dirichlet(domain: StreamDomain, concentration: float) -> StreamDomain:
    """As in NOTE (Gong et al., NeurIPS 2022): time is cut into slots, and each class is spread unevenly over them.

    Its shares of the slots are a draw from a Dirichlet distribution. In a slot, the classes come in runs.
    """
    classes, labels = domain.data.labels[domain.rows].unique(return_inverse=True)
    slots, random = min(len(classes), _MOST_SLOTS), np.random.default_rng(int(torch.randint(2**62, ())))
    runs = torch.empty_like(labels)
    for label, shares in enumerate(random.dirichlet([concentration] * slots, len(classes))):
        own = labels == label
        places = (np.arange(count := int(own.sum())) + random.random()) / count
        runs[own] = torch.from_numpy(shares.cumsum()[:-1].searchsorted(places, side="right")) * len(classes) + label
    ranks = torch.rand(slots, len(classes)).argsort(dim=1) + len(classes) * torch.arange(slots)[:, None]
    return replace(domain, rows=domain.rows[ranks.flatten()[runs].argsort(stable=True)])
