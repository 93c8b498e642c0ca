"""Infers the side and the mirror pairs of joints from their names."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import product

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+|[^\W\d_A-Za-z]+")
_SIDES = {"left": "left", "l": "left", "right": "right", "r": "right"}
_PARTS = "eye|sho|elb|wri|hip|kne|ank|heel|toe|foot|hand|arm|leg|paw|wing"
_JOINED_SIDES = [
    re.compile(pattern)
    for pattern in (
        r"(?P<side>left|right)(?P<part>.+)",
        r"(?P<part>.+?)(?<!up)(?P<side>left|right)",
        rf"(?P<side>[lr])(?P<part>(?:{_PARTS}).*)",
        r"(?P<side>l)(?P<part>ear)",  # "rear" is a word, so the pair has to be given as `mirror`
        r"(?P<side>[lr])(?P<part>[fhb])",  # LF, RH: the left fore and right hind leg
        r"(?P<part>[fhbtr])(?P<side>[lr])",  # FL, RR, TL: front left, rear right, top left
    )
]
# These mark a side only if the name with the other word also exists: `lear` and `rear`.
_OPPOSITES = (("l", "r"), ("links", "rechts"), ("gauche", "droite"), ("gauche", "droit"))
_NUMBERED = re.compile(
    r"(joint|j|key_?point|kpt?|point|pt?|landmark|lm|node|body_?part|bp)?[-_ ]?\d+", re.IGNORECASE
)
_BILATERAL_PART = re.compile(rf"\b(?:{_PARTS}|ear|antenna|horn|whisker)|(?:eye|paw|leg|wing)\b")


def get_side(name: str) -> str | None:
    """The side that a joint's name marks: "left", "right" or None."""
    return _split_side(name)[0]


def canonicalize_name(name: str) -> str:
    """The canonical spelling of `left_eye`, `Eye_L`, `LEye` and the like."""
    return "_".join(filter(None, _split_side(name)))


def _split_side(name: str) -> tuple[str | None, str]:
    words = [word.lower() for word in _WORD.findall(name)]
    # A full word takes precedence over a single letter, which may have another meaning.
    for i, word in sorted(enumerate(words), key=lambda item: -len(item[1])):
        if word in _SIDES:
            return _SIDES[word], "".join(words[:i] + words[i + 1 :])
    for pattern, (i, word) in product(_JOINED_SIDES, enumerate(words)):
        if joined := pattern.fullmatch(word):
            return _SIDES[joined["side"]], "".join([*words[:i], joined["part"], *words[i + 1 :]])
    return None, "".join(words)


def find_mirror_pairs(names: Sequence[str]) -> tuple[tuple[str, str], ...]:
    """The (left, right) pairs inferred from the names."""
    parsed = {name: _split_side(name) for name in names}
    rights = {part: name for name, (side, part) in parsed.items() if side == "right"}
    lefts = {name: part for name, (side, part) in parsed.items() if side == "left"}
    pairs = [(name, rights.pop(part)) for name, part in lefts.items() if part in rights]
    unpaired = {name.lower(): name for name in exclude_paired(names, pairs)}
    for name in list(unpaired):
        other = next((other for other in _iterate_opposites(name) if other in unpaired), None)
        if other and name in unpaired:
            pairs.append((unpaired.pop(name), unpaired.pop(other)))
    return tuple(pairs)


def find_class_flip_indices(names: Sequence[str]) -> list[int] | None:
    """The class that each one becomes in a flip; None if no two names differ only in their side."""
    indices = list(range(len(names)))
    # Classes are often arbitrary words or letters, such as `lock` and `rock`, or `L` and `R`.
    for left, right in find_mirror_pairs([n for n in names if len(n) > 1 and get_side(n)]):
        indices[names.index(left)], indices[names.index(right)] = map(names.index, (right, left))
    return indices if indices != sorted(indices) else None


def exclude_paired(names: Sequence[str], pairs: Sequence[Sequence[str]]) -> list[str]:
    """The names that are in none of the pairs."""
    paired = {name for pair in pairs for name in pair}
    return [name for name in names if name not in paired]


def are_only_numbered(names: Sequence[str]) -> bool:
    """Whether all are like `3`, `kp3` or `joint_3`, which mark no side."""
    return bool(names) and all(map(_NUMBERED.fullmatch, names))


def find_bilateral_names(names: Sequence[str]) -> list[str]:
    """Names such as `ear1` and `ear2`: an even count of a bilateral part, with no side marked."""
    by_part = defaultdict(list)
    for name in names:
        for word in _WORD.findall(name):
            if _BILATERAL_PART.search(word.lower()):
                by_part[word.lower()].append(name)
    bilateral = (name for group in by_part.values() if len(group) % 2 == 0 for name in group)
    return list(dict.fromkeys(bilateral))


def _iterate_opposites(name: str) -> Iterator[str]:
    for left, right in _OPPOSITES:
        for match in re.finditer(left, name):
            yield name[: match.start()] + right + name[match.end() :]
