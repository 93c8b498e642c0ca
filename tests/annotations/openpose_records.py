"""Minimal OpenPose JSON, and the LMDB records of any annotations."""

from tests.support.annotation_files import write_image, write_json
from torchpose_data.annotations.pose_records import PoseRecords


def write_openpose(directory, marks):
    """`marks` has each record's image and isValidation."""
    records = [
        {"dataset": "MPI", "img_paths": write_image(directory / f"{image}.png").name}
        | {"joint_self": [[n + 1, n + 1, 1]] * 16, "objpos": [n, 9], "scale_provided": 1}
        | {"isValidation": mark}
        for n, (image, mark) in enumerate(marks)
    ]
    return write_json(directory, {"root": records})


def make_records(annotations):
    records = PoseRecords(annotations, annotations.skeleton())
    return list(map(records.metadata, range(len(records))))
