"""The built-in skeletons, with their datasets' joint orders and OKS sigmas, and their detection."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from .model import Skeleton
from .symmetry import canonicalize_name

_SIDES = "left_", "right_"
_FOOT_PARTS = "big_toe", "small_toe", "heel"


def _make_limbs(*chains: str) -> list[tuple[str, str]]:
    return [limb for chain in chains for limb in pairwise(chain.split())]


def _make_preset(
    joints: str, limbs: Sequence[Sequence[str]], sigmas: str, lower: str = ""
) -> Skeleton:
    """`sigmas` are in thousandths. A joint whose name has a word of `lower` is in that half."""
    names = joints.split()
    lower_joints = [name for name in names if set(lower.split()) & set(name.split("_"))]
    upper_joints = [name for name in names if lower_joints and name not in lower_joints]
    by_name = {name: float(sigma) / 1000 for name, sigma in zip(names, sigmas.split(), strict=True)}
    return Skeleton(names, limbs, upper=upper_joints, lower=lower_joints, sigmas=by_name)


def _make_hand(root: str, prefix: str = "") -> Skeleton:
    fingers = ("thumb", "forefinger", "middle_finger", "ring_finger", "pinky_finger")
    chains = [" ".join(f"{prefix}{finger}{n}" for n in (1, 2, 3, 4)) for finger in fingers]
    limbs = _make_limbs(*(f"{root} {chain}" for chain in chains))
    sigmas = "29 22 35 37 47 26 25 24 35 18 24 22 26 17 21 21 32 20 19 22 31"
    return _make_preset(" ".join([root, *chains]), limbs, sigmas)


def _make_face() -> Skeleton:
    names = [f"face-{n}" for n in range(68)]
    curves = [names[start:stop] for start, stop in pairwise((0, 17, 22, 27, 31, 36))]
    curves += [[*names[start:stop], names[start]] for start, stop in pairwise((36, 42, 48, 60, 68))]
    # A flip reverses each of these: jaw, brows, nostrils, upper and lower eyelids, and four lips.
    runs = [range(17), range(17, 27), range(31, 36), (36, 37, 38, 39, 42, 43, 44, 45)]
    runs += [(40, 41, 46, 47), range(48, 55), range(55, 60), range(60, 65), range(65, 68)]
    mirror = [(names[run[i]], names[run[-1 - i]]) for run in runs for i in range(len(run) // 2)]
    sigmas = """42 43 44 43 40 35 31 25 20 23 29 32 37 38 43 41 45 13 12 11 11 12 12 11 11 13 15 9 7
        7 7 12 9 8 16 10 17 11 9 11 9 7 13 8 11 12 10 34 8 8 9 8 8 7 10 8 9 9 9 7 7 8 11 8 8
        8 10 8"""
    face = _make_preset(" ".join(names), _make_limbs(*map(" ".join, curves)), sigmas)
    return replace(face, mirror=mirror)


STORED_COCO = _make_preset(
    """nose left_eye right_eye left_ear right_ear left_shoulder right_shoulder
    left_elbow right_elbow left_wrist right_wrist left_hip right_hip
    left_knee right_knee left_ankle right_ankle""",
    _make_limbs(
        "left_ankle left_knee left_hip right_hip right_knee right_ankle",
        "left_hip left_shoulder right_shoulder right_hip",
        "left_shoulder left_elbow left_wrist",
        "right_shoulder right_elbow right_wrist",
        "left_eye right_eye",
        "nose left_eye left_ear left_shoulder",
        "nose right_eye right_ear right_shoulder",
    ),
    sigmas="26 25 25 35 35 79 79 72 72 62 62 107 107 87 87 89 89",
    lower="hip knee ankle",
)

STORED_MPII = _make_preset(
    """right_ankle right_knee right_hip left_hip left_knee left_ankle pelvis thorax
    upper_neck head_top right_wrist right_elbow right_shoulder
    left_shoulder left_elbow left_wrist""",
    _make_limbs(
        "right_ankle right_knee right_hip pelvis left_hip left_knee left_ankle",
        "pelvis thorax upper_neck head_top",
        "upper_neck right_shoulder right_elbow right_wrist",
        "upper_neck left_shoulder left_elbow left_wrist",
    ),
    sigmas="89 83 107 107 83 89 26 26 26 26 62 72 179 179 72 62",
    lower="pelvis hip knee ankle",
)

# OpenPose's two skeletons add a midpoint joint and define different limbs.
COCO = replace(
    STORED_COCO,
    joints="""nose neck right_shoulder right_elbow right_wrist left_shoulder left_elbow left_wrist
        right_hip right_knee right_ankle left_hip left_knee left_ankle
        right_eye left_eye right_ear left_ear""".split(),
    limbs=_make_limbs(
        "neck right_hip right_knee right_ankle",
        "neck left_hip left_knee left_ankle",
        "neck right_shoulder right_elbow right_wrist",
        "right_shoulder right_ear",
        "neck left_shoulder left_elbow left_wrist",
        "left_shoulder left_ear",
        "neck nose right_eye",
        "nose left_eye",
        "right_eye right_ear",
        "left_eye left_ear",
    ),
    midpoints={"neck": ("left_shoulder", "right_shoulder")},
)

MPII = replace(
    STORED_MPII,
    joints="""head_top upper_neck right_shoulder right_elbow right_wrist
        left_shoulder left_elbow left_wrist right_hip right_knee right_ankle
        left_hip left_knee left_ankle chest""".split(),
    limbs=_make_limbs(
        "head_top upper_neck right_shoulder right_elbow right_wrist",
        "upper_neck left_shoulder left_elbow left_wrist",
        "upper_neck chest right_hip right_knee right_ankle",
        "chest left_hip left_knee left_ankle",
    ),
    midpoints={"chest": ("pelvis", "thorax")},
)

BODY25 = _make_preset(
    """nose neck right_shoulder right_elbow right_wrist left_shoulder left_elbow left_wrist
    mid_hip right_hip right_knee right_ankle left_hip left_knee left_ankle
    right_eye left_eye right_ear left_ear
    left_big_toe left_small_toe left_heel right_big_toe right_small_toe right_heel""",
    [  # in the order of the fields that OpenPose's network outputs
        *_make_limbs("neck mid_hip", "right_hip right_knee right_ankle", "mid_hip right_hip"),
        *_make_limbs("mid_hip left_hip left_knee left_ankle"),
        *COCO.limbs[6:],
        *_make_limbs("left_ankle left_big_toe left_small_toe", "left_ankle left_heel"),
        *_make_limbs("right_ankle right_big_toe right_small_toe", "right_ankle right_heel"),
    ],
    sigmas="26 79 79 72 62 79 72 62 107 107 87 89 107 87 89 25 25 35 35 68 66 66 92 94 94",
    lower="hip knee ankle toe heel",
)

CROWDPOSE = _make_preset(
    " ".join([*STORED_COCO.joints[5:], "head", "neck"]),
    _make_limbs(
        "neck head",
        "neck left_shoulder left_elbow left_wrist",
        "neck right_shoulder right_elbow right_wrist",
        "neck left_hip left_knee left_ankle",
        "neck right_hip right_knee right_ankle",
    ),
    sigmas="79 79 72 72 62 62 107 107 87 87 89 89 79 79",
    lower="hip knee ankle",
)

AIC = _make_preset(
    """right_shoulder right_elbow right_wrist left_shoulder left_elbow left_wrist
    right_hip right_knee right_ankle left_hip left_knee left_ankle head_top neck""",
    _make_limbs(
        "right_wrist right_elbow right_shoulder neck left_shoulder left_elbow left_wrist",
        "right_ankle right_knee right_hip left_hip left_knee left_ankle",
        "head_top neck",
        "right_shoulder right_hip",
        "left_shoulder left_hip",
    ),
    sigmas="""13.88152 15.15228 10.57665 14.17709 14.97891 14.02144 39.09642 36.86941 19.81803
    38.43971 34.12318 24.15081 12.91456 12.36173""",
    lower="hip knee ankle",
)

HALPE26 = _make_preset(
    " ".join(STORED_COCO.joints)
    + " head neck hip left_big_toe right_big_toe left_small_toe right_small_toe"
    + " left_heel right_heel",
    _make_limbs(
        "left_ankle left_knee left_hip hip",
        "right_ankle right_knee right_hip hip",
        "head neck hip",
        "neck left_shoulder left_elbow left_wrist",
        "neck right_shoulder right_elbow right_wrist",
        "left_eye right_eye",
        *(f"nose {side}eye" for side in _SIDES),
        *(f"{side}eye {side}ear" for side in _SIDES),
        *(f"{side}ear {side}shoulder" for side in _SIDES),
        *(f"{side}ankle {side}{part}" for side in _SIDES for part in _FOOT_PARTS),
    ),
    sigmas="26 25 25 35 35 79 79 72 72 62 62 107 107 87 87 89 89 26 26 66 79 79 79 79 79 79",
    lower="hip knee ankle toe heel",
)

AP10K = _make_preset(
    """left_eye right_eye nose neck root_of_tail left_shoulder left_elbow left_front_paw
    right_shoulder right_elbow right_front_paw left_hip left_knee left_back_paw
    right_hip right_knee right_back_paw""",
    _make_limbs(
        "left_eye right_eye",
        "left_eye nose",
        "right_eye nose neck root_of_tail",
        "neck left_shoulder left_elbow left_front_paw",
        "neck right_shoulder right_elbow right_front_paw",
        "root_of_tail left_hip left_knee left_back_paw",
        "root_of_tail right_hip right_knee right_back_paw",
    ),
    sigmas="25 25 26 35 35 79 72 62 79 72 62 107 87 89 107 87 89",
    lower="tail hip knee back",
)

FACE68 = _make_face()


def _make_wholebody() -> Skeleton:
    feet = [(f"{side}ankle", side + part) for side in _SIDES for part in _FOOT_PARTS]
    left, right = (_make_hand(f"{side}hand_root", side) for side in _SIDES)
    wrists = [(f"{side}wrist", f"{side}hand_root") for side in _SIDES]  # attach the hands
    foot_sigmas = {name: BODY25.sigmas[name] for _, name in feet}
    sigmas = {**STORED_COCO.sigmas, **foot_sigmas, **FACE68.sigmas, **left.sigmas, **right.sigmas}
    limbs = [*STORED_COCO.limbs, *feet, *left.limbs, *right.limbs, *wrists]
    mirror = [*Skeleton(list(sigmas)).mirror_pairs, *FACE68.mirror_pairs]
    # As in mmpose, the face and the hands are in neither half.
    lower = [*STORED_COCO.lower, *foot_sigmas]
    return Skeleton(list(sigmas), limbs, mirror, upper=COCO.upper, lower=lower, sigmas=sigmas)


OPENPOSE_PRESETS = {"coco": COCO, "mpii": MPII}  # OpenPose's, which Caffe's layer supports
PRESETS = OPENPOSE_PRESETS | {
    "body25": BODY25,
    "wholebody": _make_wholebody(),
    "crowdpose": CROWDPOSE,
    "aic": AIC,
    "halpe26": HALPE26,
    "ap10k": AP10K,
    "hand": replace(_make_hand("wrist"), mirror=()),
    "face68": FACE68,
}

_WHOLEBODY_PARTS = "body", "foot", "face", "lefthand", "righthand"
WHOLEBODY_RESULT_KEYS = {part: f"{part}_kpts" for part in _WHOLEBODY_PARTS} | {"body": "keypoints"}

_BODY25_MIDPOINTS = {**COCO.midpoints, "mid_hip": ("left_hip", "right_hip")}
_ABBREVIATIONS = {
    "sho": "shoulder", "elb": "elbow", "wri": "wrist", "kne": "knee", "ank": "ankle",
    "pelv": "pelvis", "thrx": "thorax", "neck": "upperneck", "head": "headtop",
    "tophead": "headtop", "rear": "right_ear", "fpaw": "frontpaw", "bpaw": "backpaw",
}  # fmt: skip


def find_preset(names: Sequence[str]) -> Skeleton | None:
    """The preset that stores exactly these joints, in their order and spelling."""
    presets = list(map(get_stored_skeleton, PRESETS.values()))
    # AI Challenger has CrowdPose's joints in another order, so an equal order takes precedence.
    presets.sort(key=lambda preset: _match_names(names, preset) != list(preset.stored))
    for preset in presets:
        if matched := _match_names(names, preset):
            reordered = replace(preset, joints=matched, stored=matched, mirror=preset.mirror_pairs)
            return reordered.renamed(dict(zip(matched, names, strict=True)))
    return None


def find_openpose_skeleton(names: Sequence[str]) -> Skeleton | None:
    """OpenPose's skeleton for a file with exactly these joints, in any spelling and order."""
    for preset in OPENPOSE_PRESETS.values():
        if matched := _match_names(names, preset):
            return preset.stored_as(matched)
    return None


def is_openpose_skeleton(skeleton: Skeleton) -> bool:
    """Whether `skeleton` has the joints and limbs of one of OpenPose's, in any stored order."""
    layouts = ((preset.joints, preset.limbs) for preset in OPENPOSE_PRESETS.values())
    return (skeleton.joints, skeleton.limbs) in layouts


def get_stored_skeleton(skeleton: Skeleton) -> Skeleton:
    """For one of OpenPose's skeletons, that of the stored joints; any other one unchanged."""
    return {COCO: STORED_COCO, MPII: STORED_MPII}.get(skeleton, skeleton)


def get_wholebody_parts(names: Sequence[str]) -> dict[str, slice]:
    """The joints of each COCO-WholeBody part; empty if `names` are not that dataset's joints."""
    if tuple(names[17:]) != PRESETS["wholebody"].joints[17:]:
        return {}
    bounds = pairwise((0, 17, 23, 91, 112, 133))
    return {part: slice(*bound) for part, bound in zip(_WHOLEBODY_PARTS, bounds, strict=True)}


def adapt_preset(skeleton: Skeleton, names: Sequence[str]) -> Skeleton:
    """A preset, adapted to a file with the joints `names`; any other skeleton unchanged."""
    if skeleton not in map(get_stored_skeleton, PRESETS.values()) or not names:
        return skeleton
    if matched := _match_names(names, skeleton):
        pairs = zip(matched, names, strict=True)  # such as `head` and `top_head`
        synonyms = {a: b for a, b in pairs if canonicalize_name(a) != canonicalize_name(b)}
        return skeleton.renamed(synonyms)
    if skeleton == BODY25:  # COCO's foot annotations have no neck and no mid-hip
        stored = set(map(canonicalize_name, names))
        missing = {k: v for k, v in _BODY25_MIDPOINTS.items() if canonicalize_name(k) not in stored}
        return replace(skeleton, midpoints=missing)
    return skeleton


def _match_names(names: Sequence[str], preset: Skeleton) -> list[str] | None:
    """The preset's name for each of `names`; None unless they are exactly its stored joints."""
    if len(names) != len(preset.stored):
        return None
    keys = list(map(_expand_name, names))
    name_by_key = {_expand_name(name): name for name in preset.stored}
    return [name_by_key[key] for key in keys] if sorted(keys) == sorted(name_by_key) else None


def _expand_name(name: str) -> str:
    side, separator, part = canonicalize_name(name).rpartition("_")
    return side + separator + _ABBREVIATIONS.get(part, part)
