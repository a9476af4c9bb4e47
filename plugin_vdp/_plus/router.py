"""Gives each image of a batch to a domain, and makes new domains of the images that fit none. Nothing is mutated."""

from collections import Counter
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from plugin_vdp._plus.learning.stages import Collecting, Domain
from plugin_vdp._plus.memory import KEPT_PREDICTIONS, MIN_ESTABLISHED, Memory
from plugin_vdp._plus.routing.group import Group
from plugin_vdp._plus.routing.mixture import NO_DOMAIN, assign, updated_shares
from plugin_vdp._plus.routing.repeats import Scenes
from plugin_vdp._plus.routing.signature import signatures_of

_REPEAT_WEIGHT = 1 / 16  # of a frame that repeats a scene, in the domains' shares
CLASS_TOLERANCE = 3  # times `threshold`: a change in which classes are present can move a feature that far
_FADED_SHARE, _SHIFT_SHARE = 0.15, 0.5  # a shift: the current domain is under the first, and another is over the second
_SHIFT_SHARE_OF_FEW = 0.9  # if that one has few distinct images: one odd scene is no shift until it has lasted
_COMMON_SHARE = 0.3  # a domain with more is watched for small changes too
_SPLIT_EVERY = 16  # images, at which a domain is tested for being two
_SPLIT_SHARE = 1e-12  # of a part that is split off, until its images are counted. None at all would keep it for ever
_MIN_REMAINDER = 0.75  # a domain that keeps less of its images in a split searches for its prompt again


@dataclass(frozen=True)
class Batch:
    scenes: Scenes  # with those of this batch
    signatures: Tensor  # of each image's scene
    weights: Tensor
    distinct: Tensor  # a mask of the images that begin a scene
    newcomers: Group  # those images
    dense: bool  # they are views of frames for segmentation or detection, which come one at a time and are few

    @classmethod
    def of(cls, images: Tensor, own_signatures: Tensor, memory: Memory, dense: bool = False) -> "Batch":
        scenes, signatures, distinct = memory.scenes.matched(images, own_signatures, strict=dense)
        newcomers = Group(memory.arrivals + distinct.cumsum(0) - 1, signatures, images)[distinct]
        return cls(scenes, signatures, torch.where(distinct, 1, _REPEAT_WEIGHT), distinct, newcomers, dense)


def route(memory: Memory, batch: Batch, tolerance: float) -> tuple[Memory, Tensor]:
    """The memory with the batch in its domains, and the number of each image's domain, or NO_DOMAIN.

    `tolerance` is the largest change, in deviations, that leaves a domain the same one.
    """
    start, numbers = memory.arrivals, _numbers(memory, batch)
    joined = _joined(memory, batch, numbers)
    regrouped = _regrouped(joined, batch, numbers, tolerance) if len(batch.newcomers) else joined
    if regrouped is not joined:  # with the new domains known, each image chooses again
        numbers = _numbers(regrouped, batch)
        earlier = [replace(each, members=each.members[each.members.arrivals < start]) for each in regrouped.domains]
        joined = _joined(replace(regrouped, domains=tuple(earlier)), batch, numbers)
    joined = replace(joined, scenes=batch.scenes, arrivals=start + len(batch.newcomers))
    return _with_shares(joined, batch, numbers), numbers


def known_domains(memory: Memory, images: Tensor, dense: bool = False) -> Tensor:
    """The number of each image's domain among those that are known already, or NO_DOMAIN."""
    return _numbers(memory, Batch.of(images, signatures_of(images), memory, dense))


def after_light_change(memory: Memory, frame: Tensor, signature: Tensor, before: Tensor) -> Memory:
    """The memory once a shot has changed its look. The domain that fits `frame`, or a new one, takes the stream over.

    The shot had the signature `before`. Scenes are forgotten, so that a return to that look is noticed too.
    """
    if (origin := _likeliest(memory, frame, before)) is None:
        return memory
    members = origin.members  # the first frame of the new look may have joined them
    nearer = (members.signatures - signature).norm(dim=1) < (members.signatures - before).norm(dim=1)
    stray = nearer & (members.arrivals == members.arrivals.max())
    memory = memory.with_domain(replace(origin, share=0, members=members if stray.all() else members[~stray]))

    taker = _likeliest(memory, frame, signature)
    if taker is None or taker.number == origin.number:
        group = Group(torch.tensor([memory.arrivals], device=frame.device), signature, frame)
        memory = replace(memory, arrivals=memory.arrivals + 1, count=memory.count + 1)
        taker = Domain.new(memory.count, group, 0, origin.prompt)
    others = [domain for domain in memory.domains if domain.number != taker.number]
    return replace(
        memory,
        domains=(replace(taker, share=1 - sum(domain.share for domain in others)), *others),
        current=taker.number,
        shifts=memory.shifts + (memory.current != taker.number),
        scenes=Scenes(signature.new_empty(0), signature.new_empty(0)).matched(frame, signature)[0],
    )


def _likeliest(memory: Memory, like: Tensor, signature: Tensor) -> Domain | None:
    """For one signature of an image `like` these, however common each domain is."""
    domains = [domain for domain in memory.domains if domain.fits(like)]
    shares, weight = signature.new_ones(len(domains)), signature.new_ones(1)
    place = int(assign([domain.members for domain in domains], shares, signature.view(1, -1), weight))
    return None if place == NO_DOMAIN else domains[place]


def has_changed(memory: Memory, new: int, tolerance: float) -> bool:
    """Whether the latest images of a common domain are over `tolerance` from its earlier ones."""
    common = (domain for domain in memory.domains if domain.share > _COMMON_SHARE)
    return any(d.members.change(max(round(new * d.share), KEPT_PREDICTIONS), tolerance) is not None for d in common)


def _numbers(memory: Memory, batch: Batch) -> Tensor:
    domains = [domain for domain in memory.domains if domain.fits(batch.newcomers.images)]
    shares = batch.signatures.new_tensor([domain.share for domain in domains])
    places = assign([domain.members for domain in domains], shares, batch.signatures, batch.weights)
    return places.new_tensor([*(domain.number for domain in domains), NO_DOMAIN])[places]


def _joined(memory: Memory, batch: Batch, numbers: Tensor) -> Memory:
    numbers = numbers[batch.distinct]
    present = set(numbers.tolist())
    domains = [
        replace(d, members=d.members + batch.newcomers[numbers == d.number]) if d.number in present else d
        for d in memory.domains
    ]
    return replace(memory, domains=tuple(domain for domain in domains if len(domain.members)))


def _regrouped(memory: Memory, batch: Batch, numbers: Tensor, tolerance: float) -> Memory:
    """Images leave a domain if they are its latest and differ from the rest, or if it has two modes."""
    numbers = numbers[batch.distinct]
    counts, changed, split_off = Counter(numbers.tolist()), [], []
    for domain in (each for each in memory.domains if each.number in counts):
        members, new = domain.members, counts[domain.number]
        if (part := members.change(new, tolerance)) is None and batch.dense:
            part = members.run(tolerance)
        if part is not None:
            memory = memory.with_domain(replace(domain, members=members[~part]))
            changed.append((members[part], domain))
        elif _is_split_due(memory.arrivals, len(numbers), len(members) - new) and (part := members.split()) is not None:
            stage = Collecting(1, domain.prompt) if (~part).float().mean() < _MIN_REMAINDER else domain.stage
            first, *others = _single_groups(members[~part])
            memory = memory.with_domain(replace(domain, members=first, stage=stage))
            split_off += [(group, domain) for group in (*others, *_single_groups(members[part]))]

    # One new domain's images may have gone to several old ones, and to none.
    leaving = [group for group, _ in changed] + [batch.newcomers[numbers == NO_DOMAIN]] * (NO_DOMAIN in counts)
    origin = max(changed, key=lambda pair: len(pair[0]), default=(None, None))[1]
    for group in _single_groups(sum(leaving[1:], leaving[0])) if leaving else ():
        share = float(updated_shares(torch.zeros(()), *torch.tensor([min(len(group), len(numbers)), len(numbers)])))
        memory = _placed(memory, group, origin, tolerance, share)
        if batch.dense and origin:
            memory = _taken_over(memory, origin.number, int(group.arrivals[-1]))
    for group, domain in split_off:
        memory = _placed(memory, group, domain, tolerance, _SPLIT_SHARE)
    return memory


def _taken_over(memory: Memory, number: int, arrival: int) -> Memory:
    """The domain that holds the image `arrival` takes the share of domain `number`, and so gets the next images."""
    origin = next(domain for domain in memory.domains if domain.number == number)
    taker = next(domain for domain in memory.domains if arrival in domain.members.arrivals)
    memory = memory.with_domain(replace(origin, share=0))
    return memory.with_domain(replace(taker, share=min(taker.share + origin.share, 1)))


def _is_split_due(arrivals: int, new: int, size: int) -> bool:
    """Each time that the stream passes a multiple of a count, which is larger once the domain is."""
    every = _SPLIT_EVERY * (1 if size < 4 * _SPLIT_EVERY else 8)
    return (arrivals + new) // every > arrivals // every


def _single_groups(group: Group) -> list[Group]:
    part = group.split()
    return [group] if part is None else [*_single_groups(group[~part]), *_single_groups(group[part])]


def _placed(memory: Memory, group: Group, origin: Domain | None, tolerance: float, share: float) -> Memory:
    """With `group` in the nearest domain that it matches, other than the one that it left; or else in a new one."""
    others = [d for d in memory.domains if d.fits(group.images) and (origin is None or d.number != origin.number)]
    nearest = min(others, key=lambda domain: domain.members.gap(group), default=None)
    if nearest is not None and nearest.members.gap(group) <= tolerance:
        return memory.with_domain(replace(nearest, members=nearest.members + group))
    rival = origin.prompt if origin else None
    domain = Domain.new(memory.count + 1, group, share, rival)
    return replace(memory, domains=(domain, *memory.domains), count=domain.number)


def _with_shares(memory: Memory, batch: Batch, numbers: Tensor) -> Memory:
    """With the domains of this batch first, the commonest leading, and with a shift counted if there was one."""
    if not memory.domains:
        return memory
    members = numbers == numbers.new_tensor([domain.number for domain in memory.domains])[:, None]
    counts, shares = members.float() @ batch.weights, batch.weights.new_tensor([d.share for d in memory.domains])
    rows = zip(
        counts.tolist(), updated_shares(shares, counts, batch.weights.sum()).tolist(), memory.domains, strict=True
    )
    domains = tuple(replace(domain, share=share) for _, share, domain in sorted(rows, key=lambda row: -row[0]))
    current = next((domain.share for domain in domains if domain.number == memory.current), 0)
    needed = _SHIFT_SHARE if len(domains[0].members) >= MIN_ESTABLISHED else _SHIFT_SHARE_OF_FEW
    if current > _FADED_SHARE or domains[0].share < needed:
        return replace(memory, domains=domains)
    return replace(memory, domains=domains, current=domains[0].number, shifts=memory.shifts + bool(memory.current))
