import pytest

from torchpose_data.core.errors import ConfigError
from torchpose_data.skeleton.model import Skeleton
from torchpose_data.skeleton.symmetry import get_side

PAIRS = """left_eye:right_eye eye_left:eye_right L_Eye:R_Eye Eye_L:Eye_R eyeL:eyeR
    forelegL1:forelegR1 LShoulder:RShoulder leftWrist:rightWrist lefthip:righthip lknee:rknee
    LEFT-EAR:RIGHT-EAR hand.L:hand.R L_F_Paw:R_F_Paw LF_hoof:RF_hoof wheel_RL:wheel_RR
    front_left_paw:front_right_paw left_thumb1:right_thumb1 earl:earr lear:rear
    lantenna:rantenna Ohr_links:Ohr_rechts lt_paw:rt_paw"""


@pytest.mark.parametrize("pair", PAIRS.split())
def test_mirror_pairs_are_found_in_every_spelling(pair):
    left, right = pair.split(":")
    skeleton = Skeleton([right, "nose", left])
    assert skeleton.mirror_pairs == ((left, right),)
    assert skeleton.indices.mirror.tolist() == [2, 1, 0]


@pytest.mark.parametrize("name", "ring_finger1 leg rear rump lip upright root_of_tail tail".split())
def test_words_that_resemble_a_side_have_no_side(name):
    assert get_side(name) is None


def test_unpaired_side_is_reported_unless_mirror_is_set():
    names = ["left_eye", "right_eye", "left_ear", "rigth_ear"]
    assert Skeleton(names).unpaired == ("left_ear",)
    assert Skeleton(names, mirror=[names[2:]]).unpaired == ()


def test_bilateral_names_warn_even_with_another_pair():
    Skeleton(["left_eye", "right_eye", "tail1", "tail2", "head"]).require_flippable()
    with pytest.warns(UserWarning, match="ear1, ear2 may be left and right"):
        Skeleton(["left_eye", "right_eye", "ear1", "ear2"]).require_flippable()


def test_unpaired_error_offers_flip_prob():
    with pytest.raises(ConfigError, match=r"paw1LH, paw4RH marks a side.*flip_prob=0"):
        Skeleton(["paw1LH", "paw4RH"]).require_flippable()
