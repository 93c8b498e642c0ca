"""Small DeepLabCut projects and sources from arrays."""

import numpy as np

from tests.support.annotation_files import write_image
from torchpose_data.annotations.load import open_annotations
from torchpose_data.annotations.model import Annotations
from torchpose_data.annotations.settings import AnnotationSettings

LABELS = """scorer,me,me,me,me,me,me
bodyparts,snout,snout,leftear,leftear,rightear,rightear
coords,x,y,x,y,x,y
labeled-data/day1/img0.png,10.5,20,,,30,25
labeled-data/day1/img1.png,11,21,12,22,13,23
"""
CONFIG = """scorer: me
project_path: /gone/away
bodyparts: [snout, leftear, rightear]
skeleton: [[snout, leftear], [snout, rightear]]
"""


def write_project(root, labels=LABELS, config=CONFIG, video="day1"):
    for n in range(3):
        write_image(root / f"labeled-data/{video}/img{n}.png")
    (root / f"labeled-data/{video}/CollectedData_me.csv").write_bytes(labels.encode())
    (root / "config.yaml").write_text(config)
    return root


def open_phase(source, phase="train", skeleton=None, **settings):
    return open_annotations(source, AnnotationSettings(**settings), phase, skeleton=skeleton)


def make_numbered_annotations(names, count=1):
    """Image i has the grey value i, and its joint k lies at (k + 1, i + 1)."""
    images = [np.full((40, 60), i % 256, np.uint8) for i in range(count)]
    points = [[[k + 1, i + 1] for k in range(len(names))] for i in range(count)]
    return Annotations.from_arrays(images, points, names)
