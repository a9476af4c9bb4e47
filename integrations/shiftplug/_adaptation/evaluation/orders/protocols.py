"""The protocols: in what order a stream's images are played. Each draws from the global generator."""

from collections.abc import Sequence
from dataclasses import replace
from numbers import Real

import torch

from shiftplug._adaptation.corruptions.severities import CorruptedSet
from shiftplug._adaptation.evaluation.orders.clips import as_clips
from shiftplug._adaptation.evaluation.orders.drift import drift
from shiftplug._adaptation.evaluation.orders.skew import by_class, by_dirichlet
from shiftplug._adaptation.evaluation.segments import Segment, StreamDomain
from shiftplug._core.errors import ShiftplugError, whole_number

PROTOCOLS = (
    "continual",
    "reset",
    "gradual",
    "mixed",
    "correlated",
    "dirichlet",
    "recurring",
    "video",
    "clips",
    "drift",
    "few-classes",
)
_ROUNDS = 3
MAX_ROUNDS = 1000
_CONCENTRATION = 0.1  # NOTE's and RoTTA's
_CONCENTRATIONS = 1e-6, 1e6


def check_protocol(protocol: str, rounds: int | None) -> int:
    """The number of rounds, once both are known to be valid."""
    if protocol not in PROTOCOLS:
        raise ShiftplugError(f"unknown protocol {protocol!r}; protocols: {', '.join(PROTOCOLS)}")
    if rounds is None:
        return _ROUNDS if protocol == "recurring" else 1
    if protocol != "recurring":
        raise ShiftplugError(f"rounds is for the protocol recurring, not {protocol}")
    if whole_number("rounds", rounds) > MAX_ROUNDS:
        raise ShiftplugError(f"rounds must be at most {MAX_ROUNDS}, not {rounds}")
    return rounds


def check_concentration(protocol: str, concentration: float | None) -> float | None:
    """The one that the protocol uses."""
    if concentration is None:
        return _CONCENTRATION if protocol == "dirichlet" else None
    if protocol != "dirichlet":
        raise ShiftplugError(f"concentration is for the protocol dirichlet, not {protocol}")
    least, most = _CONCENTRATIONS
    if isinstance(concentration, bool) or not (isinstance(concentration, Real) and least <= concentration <= most):
        raise ShiftplugError(f"concentration must be a number from {least:g} to {most:g}, not {concentration!r}")
    return float(concentration)


def arrange(protocol: str, domains: Sequence[StreamDomain], rounds: int, concentration: float | None) -> list[Segment]:
    if protocol == "gradual":
        return [_alone(step) for domain in domains for step in _rising_and_falling(domain)]
    if protocol == "mixed":
        return [_mixed(domains)]
    if protocol == "drift":
        return [drift(domains)]
    if protocol == "correlated":
        return [_alone(by_class(domain)) for domain in domains]
    if concentration is not None:
        return [_alone(by_dirichlet(domain, concentration)) for domain in domains]
    if protocol == "clips":
        return [_alone(as_clips(domain)) for domain in domains]
    once = [replace(_alone(domain), reset=protocol == "reset") for domain in domains]
    return [replace(segment, round=index) for index in range(rounds) for segment in once]


def _alone(domain: StreamDomain) -> Segment:
    return Segment(domain.name, [domain], torch.zeros((), dtype=torch.long).expand_as(domain.rows), domain.rows)


def _rising_and_falling(domain: StreamDomain) -> list[StreamDomain]:
    """Severity 1, 2, ..., the domain's own, ..., 2, 1."""
    if not isinstance(domain.data, CorruptedSet):
        raise ShiftplugError(
            f"the protocol gradual needs severities, and {domain.name!r} has none; "
            "use a corruption benchmark, or corrupt a clean set"
        )
    rising = [replace(domain, data=domain.data.at_severity(level)) for level in range(1, domain.data.severity)]
    return [*rising, domain, *reversed(rising)]


def _mixed(domains: Sequence[StreamDomain]) -> Segment:
    owners = torch.arange(len(domains)).repeat_interleave(torch.tensor([len(domain.rows) for domain in domains]))
    order = torch.randperm(len(owners))
    return Segment("mixed", domains, owners[order], torch.cat([domain.rows for domain in domains])[order])
