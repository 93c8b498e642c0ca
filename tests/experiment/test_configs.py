"""The experiments that the project ships."""

from unittest.mock import ANY

import numpy as np
import pytest

import torchpose_data as tpd
from tests.support.annotation_files import make_coco_object
from tests.support.paths import DATA, ROOT
from tests.support.synthetic import join_numbers, make_texture, write_coco, write_lines
from torchpose_data.crops.person import apply_scale_defaults
from torchpose_data.skeleton.file_format import load_skeleton
from torchpose_data.tools.demo import write_scenes

CONFIGS = ROOT / "configs"
GOLDEN = DATA / "golden"
# The source that substitutes for the real one, and the shapes of a sample's first two tensors.
CASES = {
    "openpose_coco": (GOLDEN / "cpm/coco_lmdb", (3, 368, 368), (114, 46, 46)),
    "openpose_mpii": (GOLDEN / "cpm/mpi_lmdb", (3, 368, 368), (88, 46, 46)),
    "openpose_coco_annotations": ("train.json", (3, 368, 368), (114, 46, 46)),
    "heatmap_flic": ("flic.txt", (3, 256, 256), (7, 64, 64)),
    "centernet": ("train.json", (3, 512, 512), (1, 128, 128)),
    "vitpose_coco": ("train.json", (3, 256, 192), (17, 64, 48)),
    "rtmpose_coco": ("train.json", (3, 256, 192), (17, 384)),
    "yolo_pose_coco": ("train.json", (3, 640, 640), (ANY, 4)),
    "rtmo_coco": ("train.json", (3, 640, 640), (ANY, 4)),
    "custom_skeleton": ("set.json", (3, 368, 368), (254, 46, 46)),
}


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("configs")
    rng = np.random.default_rng(0)
    write_scenes(directory, 4)
    names = list(load_skeleton(CONFIGS / "skeletons/crowdpose.yaml").joints)
    joints = np.c_[rng.integers(60, 200, (14, 2)), np.full(14, 2)]
    objects = [
        make_coco_object(100 + i, (50, 50, 160, 160), joints.ravel().tolist()) for i in range(2)
    ]
    category = {"id": 1, "name": "person", "keypoints": names}
    write_coco(directory, [make_texture(rng, 260, 260)] * 2, objects, [category])
    write_lines(directory / "flic.txt", *[f"0.png {join_numbers(joints[:7, :2])}"] * 2)
    return directory


def test_every_config_has_a_test_case():
    assert {path.stem for path in CONFIGS.glob("*.yaml")} == set(CASES)


@pytest.mark.parametrize("name", CASES)
def test_config_loads_without_its_data_and_batches_substitute_data(name, data_directory):
    source, *shapes = CASES[name]
    experiment = tpd.load_experiment(CONFIGS / f"{name}.yaml")
    overrides = [f"{split}.source={data_directory / source}" for split in experiment.splits]
    overrides += [f"images={data_directory}"] * (name == "custom_skeleton")
    experiment = experiment.with_overrides(overrides).with_shared_images()
    assert experiment.splits[:2] == ("train", "val")
    for split in experiment.splits:
        batch = next(iter(experiment.loader(split, batch_size=2, num_workers=0, meta=False)))
        assert [tuple(tensor.shape[1:]) for tensor in batch[:2]] == shapes
        assert batch[0].float().std() > 0
        assert batch[1].max() > 0.5


@pytest.mark.parametrize("name", ["openpose_coco", "heatmap_flic"])
def test_recipe_configs_equal_default_settings(name):
    settings = tpd.load_experiment(CONFIGS / f"{name}.yaml").settings()
    defaults = type(settings)(settings.source)
    defaults = vars(apply_scale_defaults(defaults, True) if "openpose" in name else defaults)
    assert {key for key in defaults if defaults[key] != vars(settings)[key]} <= {
        "scale_by",
        "num_parts",
        "np_in_lmdb",
    }
