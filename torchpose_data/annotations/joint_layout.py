"""The joints that one or several annotation files declare, and the skeleton that results."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from functools import reduce

from ..core.errors import ConfigError, DataError, suggest_name
from ..core.limits import MAX_JOINTS
from ..skeleton.model import Skeleton
from ..skeleton.presets import (
    PRESETS,
    adapt_preset,
    find_openpose_skeleton,
    find_preset,
    get_stored_skeleton,
)
from ..skeleton.symmetry import canonicalize_name


@dataclass(frozen=True)
class JointLayout:
    """The joints of a file. Limbs and mirror pairs are indices from 0."""

    source: str
    count: int
    names: tuple[str, ...] | None = None
    limbs: Sequence[tuple[int, int]] = ()
    mirror: Sequence[tuple[int, int]] = ()  # in addition to the pairs inferred from the names
    implied: Skeleton | None = None  # the skeleton of a file without names, if it is known
    error: str | None = None  # why the file's names or limbs are unusable, if they are
    columns: Mapping[int, list[int]] = field(default_factory=dict)  # the joints of each class
    sides_unknown: bool = False  # the mirror pairs are unknown, so flips are disabled
    sigmas: Sequence[float] = ()  # the OKS constants that the file states, in its order

    def __post_init__(self) -> None:
        if self.count > MAX_JOINTS:
            raise DataError(f"{self.source}: has {self.count} joints; the limit is {MAX_JOINTS}")
        if self.names and len(set(self.names)) < self.count:
            duplicate = max(self.names, key=self.names.count)
            raise DataError(f"{self.source}: two joints are named {duplicate!r}; rename one")

    def get_names(self) -> Sequence[str]:
        """The stated or implied joint names; empty if there are none."""
        return self.names or (self.implied.stored if self.implied else ())

    def bind_skeleton(self, custom: Skeleton | None) -> Skeleton:
        """`custom` over this file's joints, or the default skeleton."""
        if not self.count:
            raise ConfigError(f"{self.source}: has no keypoints, so no skeleton applies to it")
        if custom is None:
            return self._add_sigmas(self.find_openpose_skeleton() or self._build_skeleton())
        names = self.match_names(custom)
        if not (missing := _find_missing_joints(custom, names)):
            skeleton = self._add_mirror_pairs(custom.stored_as(names))
        elif self.names is not None:
            hint = suggest_name(missing[0], self.names)
            raise ConfigError(f"skeleton: {self.source} has no joint {missing[0]!r}; {hint}")
        elif len(custom.stored) == self.count:
            skeleton = self._add_mirror_pairs(custom)
        else:
            raise ConfigError(
                f"skeleton: has {len(custom.stored)} stored joints, but {self.source} has "
                f"{self.count}; list them all, in the file's order"
            )
        return skeleton if custom.sigmas else self._add_sigmas(skeleton)

    def get_plain_skeleton(self) -> Skeleton:
        """The file's joints in its order, with the attributes of a preset of those joints."""
        if self.implied and not self.names:
            return self._add_sigmas(get_stored_skeleton(self.implied))
        preset = find_preset(self.names or ())
        return self._add_sigmas(preset) if preset else self.bind_skeleton(None)

    def as_stored(self) -> Skeleton:
        """The file's joints in its order, with their mirror pairs but no limbs."""
        skeleton = Skeleton(self.get_names() or make_joint_names(self.count))
        if not self.mirror:
            return skeleton
        stated = [(skeleton.joints[a], skeleton.joints[b]) for a, b in self.mirror]
        paired = {name for pair in stated for name in pair}
        inferred = filter(paired.isdisjoint, skeleton.mirror_pairs)
        return replace(skeleton, mirror=[*stated, *inferred])

    def find_openpose_skeleton(self) -> Skeleton | None:
        return find_openpose_skeleton(self.names) if self.names else self.implied

    def match_names(self, skeleton: Skeleton) -> list[str]:
        """The file's joints, in the spelling that best matches `skeleton`. Empty if unnamed."""
        preset = self.find_openpose_skeleton()
        spellings = [self.names or (), preset.stored if preset else ()]
        options = [_match_spelling(names, skeleton.stored) for names in spellings if names]
        return min(options, key=lambda x: len(_find_missing_joints(skeleton, x)), default=[])

    def renamed(self, mapping: Mapping[str, str]) -> "JointLayout":
        old_names = self.get_names() or make_joint_names(self.count)
        names = tuple(mapping.get(name, name) for name in old_names)
        if names == tuple(old_names):
            return self
        if len(set(names)) < len(names):
            duplicate = max(names, key=names.count)
            raise ConfigError(f"rename: {self.source} would have two joints named {duplicate!r}")
        if self.implied and not self.names:
            return replace(self, implied=self.implied.renamed(mapping))
        return replace(self, names=names, sides_unknown=False)

    def _add_sigmas(self, skeleton: Skeleton) -> Skeleton:
        if not self.sigmas:
            return skeleton
        return replace(skeleton, sigmas=dict(zip(skeleton.stored, self.sigmas, strict=True)))

    def _add_mirror_pairs(self, skeleton: Skeleton) -> Skeleton:
        """`skeleton`, plus the file's pairs among the joints that it leaves unpaired."""
        unpaired = set(skeleton.joints).difference(*skeleton.mirror_pairs)
        stated = [(skeleton.stored[a], skeleton.stored[b]) for a, b in self.mirror]
        extra = list(filter(unpaired.issuperset, stated))
        # Setting `mirror` would suppress the error for a side that still has no partner.
        if skeleton.mirror is not None or not extra or set(skeleton.unpaired).difference(*extra):
            return skeleton
        return replace(skeleton, mirror=[*skeleton.mirror_pairs, *extra])

    def _build_skeleton(self) -> Skeleton:
        stored = self.as_stored()
        limbs = [(stored.joints[a], stored.joints[b]) for a, b in self.limbs]
        if preset := find_preset(stored.joints):
            agrees = stored.mirror_pairs and (stored.indices.mirror == preset.indices.mirror).all()
            is_complete = stored.mirror or (agrees and not stored.unpaired)
            mirror = stored.mirror if is_complete else preset.mirror
            return replace(preset, limbs=limbs or preset.limbs, mirror=mirror)
        if self.error:
            raise ConfigError(
                f"{self.source}: {self.error}. Pass skeleton= with the joints and limbs by name, "
                "as a Skeleton or a YAML file"
            )
        return replace(stored, limbs=limbs)


@dataclass(frozen=True)
class MergedLayout(JointLayout):
    """The joints of several sources. `parts` has each source's layout and its columns here."""

    parts: Sequence[tuple[JointLayout, list[int]]] = ()

    def bind_skeleton(self, custom: Skeleton | None) -> Skeleton:
        if custom is not None:
            return super().bind_skeleton(custom)
        skeletons = [layout.bind_skeleton(None) for layout, _ in self.parts]
        midpoints = {canonicalize_name(name) for part in skeletons for name in part.midpoints}
        # OpenPose's neck is a midpoint, which must not be confused with a labelled neck.
        if midpoints.isdisjoint(map(canonicalize_name, self.get_names())):
            return self._merge_skeletons(skeletons)
        return self.get_plain_skeleton()

    def get_plain_skeleton(self) -> Skeleton:
        skeletons = (layout.get_plain_skeleton() for layout, _ in self.parts)
        return find_preset(self.get_names()) or self._merge_skeletons(skeletons)

    def _merge_skeletons(self, skeletons: Iterable[Skeleton]) -> Skeleton:
        names = self.get_names()
        renamed = [
            skeleton.renamed(dict(zip(skeleton.stored, (names[i] for i in columns), strict=True)))
            for skeleton, (_, columns) in zip(skeletons, self.parts, strict=True)
        ]
        try:
            return reduce(_merge_two_skeletons, renamed).stored_as(names)
        except ConfigError as error:
            raise ConfigError(
                f"{self.source}: their skeletons cannot be merged ({error}); pass skeleton= "
                "(--skeleton) with the joints and limbs to learn"
            ) from None


def make_joint_names(count: int) -> tuple[str, ...]:
    """Names for joints that a file leaves unnamed."""
    return tuple(f"joint_{index}" for index in range(count))


def merge_layouts(
    layouts: Sequence[JointLayout], custom: Skeleton | None
) -> tuple[JointLayout, list[list[int]]]:
    """The union of the sources' joints, and the columns of each source in it."""
    source = " + ".join(layout.source for layout in layouts)
    first = replace(layouts[0], source=source, columns={})
    if all(replace(layout, source=source, columns={}) == first for layout in layouts):
        return first, [list(range(first.count))] * len(layouts)
    names: list[str] = []
    columns = []
    for layout in layouts:
        part_names = _match_spelling(_get_merge_names(layout, custom, source), names)
        names += [name for name in part_names if name not in names]
        columns.append(list(map(names.index, part_names)))
    for name in _find_missing_joints(adapt_preset(custom, names), names) if custom else ():
        hint = suggest_name(name, names)
        raise ConfigError(f"skeleton: no source has the joint {name!r}; {hint}")
    parts = [part for part in zip(layouts, columns, strict=True) if part[1]]
    pairs = [(column[a], column[b]) for layout, column in parts for a, b in layout.mirror]
    mirror = list({frozenset(pair): pair for pair in pairs}.values())
    return MergedLayout(source, len(names), tuple(names), mirror=mirror, parts=parts), columns


def find_absent_joints(layouts: Sequence[JointLayout], skeleton: Skeleton) -> list[str]:
    """The joints of a preset that none of the sources has, which can get weight 0.

    Empty if the mismatch is probably a mistake, which binding the skeleton then reports: it is no
    preset, it shares few joints with the sources, or a source misspells one of its joints.
    """
    by_position = any(not x.names and x.count == len(skeleton.stored) for x in layouts)
    if by_position or not all(x.get_names() for x in layouts) or not find_preset(skeleton.stored):
        return []
    skeleton = adapt_preset(skeleton, list({name for x in layouts for name in x.get_names()}))
    names = {name for layout in layouts for name in layout.match_names(skeleton)}
    if 2 * len(names.intersection(skeleton.stored)) <= min(len(names), len(skeleton.stored)):
        return []
    absent = list(dict.fromkeys(_find_missing_joints(skeleton, list(names))))
    known = {canonicalize_name(name) for preset in PRESETS.values() for name in preset.stored}
    unknown = set(map(canonicalize_name, names)) - known
    is_misspelt = (get_close_matches(canonicalize_name(name), unknown, 1, 0.75) for name in absent)
    return [] if any(is_misspelt) else absent


def _get_merge_names(layout: JointLayout, custom: Skeleton | None, sources: str) -> Sequence[str]:
    if not layout.count:
        return ()
    if custom is not None:
        names = layout.match_names(custom)
        # Unnamed joints are matched by position. For unrelated names, binding raises.
        is_unmatched = set(names).isdisjoint(custom.stored)
        return layout.bind_skeleton(custom).stored if is_unmatched else names
    if preset := layout.find_openpose_skeleton():
        return preset.stored
    if not layout.names:
        raise ConfigError(
            f"{sources} differ in their joints, and {layout.source} does not name them, so they "
            "cannot be matched; name the keypoints in that file, or pass skeleton= with its joints"
        )
    return layout.names


def _merge_two_skeletons(first: Skeleton, second: Skeleton) -> Skeleton:
    mirror = None
    if first.mirror is not None or second.mirror is not None:
        mirror = _merge_pairs(first.mirror_pairs, second.mirror_pairs)
        for name in {*first.unpaired, *second.unpaired}.difference(*mirror):
            raise ConfigError(f"{name} marks a side but has no partner")
    upper = dict.fromkeys([*first.upper, *second.upper])
    return Skeleton(
        joints=list(dict.fromkeys([*first.joints, *second.joints])),
        limbs=_merge_pairs(first.limbs, second.limbs),
        mirror=mirror,
        midpoints={**first.midpoints, **second.midpoints},
        stored=list(dict.fromkeys([*first.stored, *second.stored])),
        upper=list(upper),
        lower=[name for name in dict.fromkeys([*first.lower, *second.lower]) if name not in upper],
        sigmas={**second.sigmas, **first.sigmas},
    )


def _merge_pairs(
    first: Sequence[Sequence[str]], second: Sequence[Sequence[str]]
) -> list[Sequence[str]]:
    existing = set(map(frozenset, first))
    return [*first, *(pair for pair in second if frozenset(pair) not in existing)]


def _match_spelling(names: Sequence[str], reference: Sequence[str]) -> list[str]:
    """`names`, each in the spelling of `reference` if that has the same joint."""
    unused = {canonicalize_name(name): name for name in reference if name not in names}
    return [
        name if name in reference else unused.pop(canonicalize_name(name), name) for name in names
    ]


def _find_missing_joints(skeleton: Skeleton, stored: Sequence[str]) -> list[str]:
    required = (end for name in skeleton.joints for end in skeleton.midpoints.get(name, (name,)))
    return [name for name in required if name not in stored]
