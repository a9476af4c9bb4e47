"""The protocols: in what order a stream's images are played. Each draws from the global generator."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from shiftplug._adaptation.corruptions.severities import CorruptedSet
from shiftplug._adaptation.evaluation.drift import drift
from shiftplug._adaptation.evaluation.segments import Segment, StreamDomain
from shiftplug._core.errors import ShiftplugError, whole_number

PROTOCOLS = ("continual", "reset", "gradual", "mixed", "correlated", "recurring", "video", "drift", "few-classes")
_ROUNDS = 3
MAX_ROUNDS = 1000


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


def arrange(protocol: str, domains: Sequence[StreamDomain], rounds: int) -> list[Segment]:
    if protocol == "gradual":
        return [_alone(step) for domain in domains for step in _rising_and_falling(domain)]
    if protocol == "mixed":
        return [_mixed(domains)]
    if protocol == "drift":
        return [drift(domains)]
    if protocol == "correlated":
        return [_alone(_by_class(domain)) for domain in domains]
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


def _by_class(domain: StreamDomain) -> StreamDomain:
    """Each class in one unbroken run, and the runs in random order."""
    labels = domain.data.labels[domain.rows]
    ranks = torch.randperm(int(labels.max()) + 1)[labels]
    return replace(domain, rows=domain.rows[ranks.argsort(stable=True)])
