import pytest

from torchpose_data.core.errors import ConfigError
from torchpose_data.skeleton.file_format import load_skeleton, save_skeleton, serialize_skeleton
from torchpose_data.skeleton.model import Skeleton
from torchpose_data.skeleton.presets import COCO, PRESETS

YAML_LITERAL_NAMES = Skeleton(["no", "1", "1e3", "é: x"], limbs=[["no", "1"]], mirror=[])


@pytest.mark.parametrize("skeleton", [*PRESETS.values(), YAML_LITERAL_NAMES])
def test_save_and_load_round_trip(skeleton, tmp_path):
    save_skeleton(skeleton, tmp_path / "s.yaml")
    assert load_skeleton(tmp_path / "s.yaml") == load_skeleton(str(tmp_path / "s.yaml")) == skeleton
    assert load_skeleton(serialize_skeleton(skeleton)) == skeleton


def test_built_ins_load_by_name():
    assert load_skeleton("coco") is load_skeleton("COCO") is load_skeleton(COCO) is COCO
    with pytest.raises(ConfigError, match="did you mean 'mpii'"):
        load_skeleton("mpi")


def test_defaults_are_omitted():
    skeleton = load_skeleton({"joints": ["eye_l", "eye_r"], "limbs": None})
    assert serialize_skeleton(skeleton) == {"joints": ["eye_l", "eye_r"]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("joints: [a]\nlimb: []", "unknown key 'limb'; did you mean 'limbs'"),
        ("limbs: []", "joints is missing"),
        ("[a, b]", "expected a mapping"),
        ("", "expected a mapping"),
        ("joints: [head, tail]\nlimbs: [[head, tale]]", "did you mean 'tail'"),
        ("joints: [a, b]\nlimbs: [[a, [b]]]", "not one of the joints"),
    ],
)
def test_invalid_file_error_has_path_and_cause(text, message, tmp_path):
    (tmp_path / "s.yaml").write_text(text)
    with pytest.raises(ConfigError, match=rf"s\.yaml: .*{message}"):
        load_skeleton(tmp_path / "s.yaml")


def test_version_1_loads_and_later_versions_are_rejected(tmp_path):
    for version in ("1", "'1'", ""):
        (tmp_path / "s.yaml").write_text(f"version: {version}\njoints: [head]\n")
        assert load_skeleton(tmp_path / "s.yaml").joints == ("head",)
    (tmp_path / "s.yaml").write_text("version: 2\njoints: [head]\n")
    with pytest.raises(ConfigError, match="has version 2"):
        load_skeleton(tmp_path / "s.yaml")
