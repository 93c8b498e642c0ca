import pickle

import pytest

from tests.support.dlc_projects import make_numbered_annotations
from torchpose_data.skeleton.presets import (
    COCO,
    MPII,
    PRESETS,
    find_openpose_skeleton,
    find_preset,
    get_stored_skeleton,
    is_openpose_skeleton,
)


def test_openpose_presets_have_caffes_layouts():
    assert (COCO.num_parts, len(COCO.stored), MPII.num_parts, len(MPII.stored)) == (56, 17, 43, 16)
    assert COCO.indices.sources[:, 1].tolist() == [
        *(0, 6, 6, 8, 10, 5, 7, 9, 12, 14, 16, 11, 13, 15, 2, 1, 4, 3)
    ]
    limbs = "0-1 1-2 2-3 3-4 1-5 5-6 6-7 1-14 14-8 8-9 9-10 14-11 11-12 12-13"
    assert " ".join(f"{a}-{b}" for a, b in MPII.indices.limbs) == limbs
    assert pickle.loads(pickle.dumps(COCO)) == COCO


@pytest.mark.parametrize(
    ("preset", "names"),
    [
        (
            MPII,
            "r ankle,r knee,r hip,l hip,l knee,l ankle,pelvis,thorax,upper neck,head top,"
            "r wrist,r elbow,r shoulder,l shoulder,l elbow,l wrist",
        ),
        (MPII, "rank,rkne,rhip,lhip,lkne,lank,pelv,thrx,neck,head,rwri,relb,rsho,lsho,lelb,lwri"),
        (
            COCO,
            "Nose,LEye,REye,LEar,rear,LShoulder,RShoulder,LElbow,RElbow,LWrist,RWrist,"
            "Hip_L,Hip_R,leftKnee,rightKnee,lankle,rankle",
        ),
    ],
)
def test_openpose_preset_is_detected_in_any_spelling_and_order(preset, names):
    names = names.split(",")
    assert find_openpose_skeleton(names) == preset
    reordered = find_openpose_skeleton(names[::-1])
    assert is_openpose_skeleton(reordered)
    assert (reordered.indices.sources == len(names) - 1 - preset.indices.sources).all()
    assert find_openpose_skeleton([*names[1:], "tail"]) is None


@pytest.mark.parametrize(
    ("name", "joints", "limbs", "pairs", "lower"),
    [
        ("coco", 17, 19, 8, 6),
        ("mpii", 16, 15, 6, 7),
        ("body25", 25, 26, 11, 13),
        ("wholebody", 133, 67, 61, 12),
        ("crowdpose", 14, 13, 6, 6),
        ("halpe26", 26, 27, 11, 13),
        ("ap10k", 17, 17, 7, 7),
        ("hand", 21, 20, 0, 0),
        ("face68", 68, 63, 29, 0),
    ],
)
def test_preset_is_complete_and_detected_in_any_order(name, joints, limbs, pairs, lower):
    preset = get_stored_skeleton(PRESETS[name])
    names = tuple(joint.upper() for joint in preset.joints[::-1])
    detected = find_preset(names)
    assert detected.joints == detected.stored == names
    counts = map(len, (detected.sigmas, detected.limbs, detected.mirror_pairs, detected.lower))
    assert list(counts) == [joints, limbs, pairs, lower]
    assert (detected.indices.mirror == joints - 1 - preset.indices.mirror[::-1]).all()
    # A mirrored limb is a limb, which a wrong pair would break.
    mirrored = preset.indices.mirror[preset.indices.limbs]
    assert set(map(frozenset, mirrored)) == set(map(frozenset, preset.indices.limbs))


def test_body25_adds_midpoints_only_for_missing_joints():
    body25, wholebody = PRESETS["body25"], make_numbered_annotations(PRESETS["wholebody"].joints)
    assert not make_numbered_annotations(body25.joints).skeleton(body25).midpoints
    assert wholebody.skeleton(body25).indices.sources[[1, 8]].tolist() == [[5, 6], [11, 12]]


def test_joint_order_distinguishes_aic_from_crowdpose():
    aic, crowdpose = PRESETS["aic"], PRESETS["crowdpose"]
    assert (len(aic.limbs), len(aic.mirror_pairs), len(aic.lower)) == (14, 6, 6)
    assert find_preset(aic.joints).sigmas["neck"] == pytest.approx(0.01236173)
    assert find_preset([*crowdpose.joints[:12], "head_top", "neck"]).sigmas["neck"] == 0.079


def test_wholebody_preset_halves_exclude_face_and_hands():
    preset = PRESETS["wholebody"]
    assert (preset.upper, preset.lower) == (preset.joints[:11], preset.joints[11:23])
