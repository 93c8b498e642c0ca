"""The skeleton model: joints, limbs and mirror pairs, all by name."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from numbers import Real
from typing import NamedTuple

import numpy as np

from ..core.errors import ConfigError, suggest_name
from ..core.limits import MAX_JOINTS, MAX_LIMBS
from ..core.settings.warning import warn
from .symmetry import exclude_paired, find_bilateral_names, find_mirror_pairs, get_side


class SkeletonIndices(NamedTuple):
    """A skeleton as the int64 arrays that kernels take."""

    sources: np.ndarray  # (joints, 2): the stored joints to average; equal unless it is a midpoint
    limbs: np.ndarray  # (limbs, 2): from, to
    mirror: np.ndarray  # (joints,): the index of each joint's counterpart in a flipped image


@dataclass(frozen=True)
class Skeleton:
    """What a network predicts, and how that follows from the joints in a file.

    Two skeletons are equal if they make the same targets, whatever their halves and sigmas.

    Args:
        joints: one heatmap each, in this order.
        limbs: (from, to) pairs; one part affinity field each.
        mirror: pairs that swap in a flip. By default they are inferred from the names
            (`left_eye`, `eyeL`, ...); `[]` says that there are none.
        midpoints: for each joint that no file holds, the two stored joints that it lies between.
        stored: the joints of a file that does not name them, in its order. By default, `joints`
            without the midpoints.
        upper: the joints of the upper body, for half-body crops.
        lower: those of the lower body.
        sigmas: COCO's OKS constant for the stored joints, by name or as a list in their order.
        extra_limbs: those of `limbs` that only group joints, and are not drawn. By default,
            OpenPose's targets add some to any skeleton but OpenPose's two; `[]` adds none.

    Example:
        >>> tpd.Skeleton(["snout", "left_ear", "right_ear"]).mirror_pairs
        (('left_ear', 'right_ear'),)
    """

    joints: Sequence[str]
    limbs: Sequence[Sequence[str]] = ()
    mirror: Sequence[Sequence[str]] | None = None
    midpoints: Mapping[str, Sequence[str]] = field(default_factory=dict, hash=False)
    stored: Sequence[str] = ()
    upper: Sequence[str] = field(default=(), compare=False)
    lower: Sequence[str] = field(default=(), compare=False)
    sigmas: Mapping[str, float] = field(default_factory=dict, compare=False)
    extra_limbs: Sequence[Sequence[str]] | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        joints = _validate_names("joints", self.joints)
        if not isinstance(self.midpoints, Mapping):
            raise ConfigError("skeleton: midpoints must be a mapping such as {neck: [left, right]}")
        _validate_known("midpoints", self.midpoints, joints)
        direct = [name for name in joints if name not in self.midpoints]
        stored = _validate_names("stored", self.stored or direct)
        _validate_known("joints", direct, stored)
        endpoints = _validate_pairs("midpoints", list(self.midpoints.values()), stored)
        mirror = None if self.mirror is None else _validate_pairs("mirror", self.mirror, joints)
        _validate_unique("mirror", [name for pair in mirror or () for name in pair])
        normalized = {
            "joints": joints,
            "limbs": _validate_pairs("limbs", self.limbs, joints),
            "mirror": mirror,
            "midpoints": dict(zip(self.midpoints, endpoints, strict=True)),
            "stored": stored,
            "sigmas": _validate_sigmas(self.sigmas, stored),
        }
        if self.extra_limbs is not None:
            normalized["extra_limbs"] = _validate_pairs("extra_limbs", self.extra_limbs, joints)
        for key, half in (("upper", self.upper), ("lower", self.lower)):
            normalized[key] = names = _validate_names(key, half) if half else ()
            _validate_known(key, names, [*joints, *stored])
        vars(self).update(normalized)  # the dataclass is frozen

    @property
    def num_parts(self) -> int:
        """Caffe's count of target channels, without the background."""
        return len(self.joints) + 2 * len(self.limbs)

    @cached_property
    def mirror_pairs(self) -> Sequence[Sequence[str]]:
        """The pairs given as `mirror`, or else those inferred from the names."""
        return find_mirror_pairs(self.joints) if self.mirror is None else self.mirror

    @cached_property
    def unpaired(self) -> tuple[str, ...]:
        """Joints whose name marks a side but that have no partner, unless `mirror` was given."""
        if self.mirror is not None:
            return ()
        return tuple(filter(get_side, exclude_paired(self.joints, self.mirror_pairs)))

    @cached_property
    def indices(self) -> SkeletonIndices:
        joint = {name: i for i, name in enumerate(self.joints)}
        stored = {name: i for i, name in enumerate(self.stored)}
        opposite = {a: b for pair in self.mirror_pairs for a, b in (pair, pair[::-1])}
        sources = [[stored[end] for end in self.midpoints.get(n, (n, n))] for n in self.joints]
        limbs = [[joint[end] for end in limb] for limb in self.limbs]
        return SkeletonIndices(
            np.array(sources, np.int64),
            np.array(limbs, np.int64).reshape(-1, 2),
            np.array([joint[opposite.get(name, name)] for name in self.joints], np.int64),
        )

    @cached_property
    def drawn_limbs(self) -> np.ndarray:
        """(N, 2) joint indices of the limbs that are not `extra_limbs`."""
        extra_limbs = set(self.extra_limbs or ())
        return self.indices.limbs[[limb not in extra_limbs for limb in self.limbs]]

    def stored_as(self, names: Sequence[str]) -> "Skeleton":
        """This skeleton for a file that holds the joints `names`, in that order."""
        known = {*self.joints, *names}
        return replace(
            self,
            stored=names,
            upper=[name for name in self.upper if name in known],
            lower=[name for name in self.lower if name in known],
            sigmas={name: sigma for name, sigma in self.sigmas.items() if name in names},
        )

    def renamed(self, names: Mapping[str, str]) -> "Skeleton":
        """This skeleton with each joint in `names` renamed."""

        def rename(old: Iterable[str]) -> list[str]:
            return [names.get(name, name) for name in old]

        return Skeleton(
            rename(self.joints),
            list(map(rename, self.limbs)),
            None if self.mirror is None else list(map(rename, self.mirror)),
            dict(zip(rename(self.midpoints), map(rename, self.midpoints.values()), strict=True)),
            rename(self.stored),
            rename(self.upper),
            rename(self.lower),
            dict(zip(rename(self.sigmas), self.sigmas.values(), strict=True)),
            self.extra_limbs and list(map(rename, self.extra_limbs)),
        )

    def require_flippable(self) -> None:
        """Raise or warn if a flip might not swap every left joint with its right one."""
        hint = "list the pairs as the skeleton's `mirror` (`[]` if none), or set flip_prob=0"
        if names := ", ".join(self.unpaired):
            raise ConfigError(f"skeleton: {names} marks a side but has no partner; {hint}")
        if self.mirror is not None:
            return
        if not self.mirror_pairs:
            warn(f"no left and right pairs among the joint names, so a flip swaps none; {hint}")
        elif bilateral := find_bilateral_names(exclude_paired(self.joints, self.mirror_pairs)):
            warn(f"{', '.join(bilateral)} may be left and right, but are not swapped; {hint}")


def _validate_names(key: str, names: object) -> tuple[str, ...]:
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise ConfigError(
            f"skeleton: {key} must be a list of names (quote any that are numbers); got "
            f"{names!r:.200}"
        )
    if not 0 < len(names) <= MAX_JOINTS:
        raise ConfigError(f"skeleton: {key} has {len(names)} names; expected 1 to {MAX_JOINTS}")
    _validate_unique(key, names)
    return tuple(names)


def _validate_sigmas(sigmas: object, stored: Sequence[str]) -> dict[str, float]:
    if isinstance(sigmas, list | tuple | np.ndarray) and len(sigmas) == len(stored):
        sigmas = dict(zip(stored, sigmas, strict=True))
    if not isinstance(sigmas, Mapping) or not all(
        isinstance(sigma, Real) and 0 < float(sigma) < np.inf for sigma in sigmas.values()
    ):
        raise ConfigError(
            f"skeleton: sigmas must be a number above 0 for each of the {len(stored)} stored "
            f"joints, as a list or by name; got {sigmas!r:.200}"
        )
    _validate_known("sigmas", sigmas, stored)
    return {name: float(sigma) for name, sigma in sigmas.items()}


def _validate_pairs(key: str, pairs: object, known: Sequence[str]) -> tuple[tuple[str, str], ...]:
    if not isinstance(pairs, list | tuple) or len(pairs) > MAX_LIMBS:
        raise ConfigError(f"skeleton: {key} must be a list of at most {MAX_LIMBS} pairs of names")
    for pair in pairs:
        if not isinstance(pair, list | tuple) or len(pair) != 2 or pair[0] == pair[1]:
            raise ConfigError(
                f"skeleton: {key} has {pair!r:.200}; expected two different joint names"
            )
        _validate_known(key, pair, known)
    return tuple((first, second) for first, second in pairs)


def _validate_known(key: str, names: Iterable[object], known: Sequence[str]) -> None:
    for name in names:
        if name not in known:
            raise ConfigError(
                f"skeleton: {key} names {name!r}, which is not one of the joints; "
                f"{suggest_name(name, known)}"
            )


def _validate_unique(key: str, names: Iterable[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise ConfigError(f"skeleton: {key} has {name!r} {count} times; list it once")
