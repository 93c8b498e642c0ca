import pytest

from torchpose_data.core.errors import ConfigError
from torchpose_data.skeleton.model import Skeleton
from torchpose_data.skeleton.presets import (
    COCO,
)


@pytest.mark.parametrize(
    ("cause", "fields"),
    [
        ("did you mean 'tail'", {"limbs": [["head", "tial"]]}),
        ("not one of the joints", {"limbs": [[0, 1]]}),
        ("two different", {"mirror": [["head", "head"]]}),
        ("2 times", {"joints": ["head", "head"]}),
        ("list of names", {"joints": "head"}),
    ],
)
def test_invalid_skeleton_error_names_the_cause(cause, fields):
    with pytest.raises(ConfigError, match=cause):
        Skeleton(**{"joints": ["head", "tail"]} | fields)


def test_halves_and_sigmas_are_keyed_by_name_and_excluded_from_equality():
    assert COCO.stored_as(COCO.stored[::-1]).sigmas["left_hip"] == 0.107
    assert Skeleton(["a", "b"], upper=["a"], sigmas=[0.1, 0.2]) == Skeleton(["a", "b"])
    with pytest.raises(ConfigError, match="each of the 2 stored"):
        Skeleton(["a", "b"], sigmas=[0.1])
