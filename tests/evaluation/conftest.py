import json

import cv2
import numpy as np
import pytest

import torchpose_data as tpd
from tests.support.benchmark_cases import IMAGE_SIDE, TWO_JOINTS
from tests.support.decoding_cases import write_coco


@pytest.fixture
def dataset(tmp_path):
    """Three images, each with one instance of two joints, and no `area` or `num_keypoints`."""
    path = write_coco(tmp_path, {i: [(1, TWO_JOINTS)] for i in (1, 2, 3)}, {1: ["head", "tail"]})
    return tpd.TopDownDataset(path, phase="test", meta=True)


@pytest.fixture
def write_document(tmp_path):
    """Writes the annotations of `benchmark_cases` with their image, and returns the path."""

    def write(document):
        cv2.imwrite(str(tmp_path / "blank.png"), np.zeros((IMAGE_SIDE, IMAGE_SIDE, 3), np.uint8))
        (tmp_path / "case.json").write_text(json.dumps(document))
        return tmp_path / "case.json"

    return write
