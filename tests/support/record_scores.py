"""Records the reference scorers' figures for `benchmark_cases` in tests/data/golden/scores.json.

Run it from its directory, in an environment with xtcocotools 1.14 and mmpose 1.3's files
(`pip install --no-deps mmpose`). It does not use this package.
"""

import json
import runpy
import sys
import tempfile
from importlib.metadata import distribution
from pathlib import Path
from unittest.mock import Mock

import numpy as np
from benchmark_cases import make_crowdpose_case, make_single_instance_case, make_wholebody_case
from xtcocotools.coco import COCO
from xtcocotools.cocoeval import COCOeval

MMPOSE = Path(distribution("mmpose").locate_file("mmpose"))


def read_sigmas(dataset_name):
    path = MMPOSE / f".mim/configs/_base_/datasets/{dataset_name}.py"
    return np.array(runpy.run_path(str(path))["dataset_info"]["sigmas"])


def compute_stats(case, iou_type, sigmas, use_area=True):
    with tempfile.TemporaryDirectory() as directory:
        paths = [f"{directory}/{name}.json" for name in ("annotations", "results")]
        for path, content in zip(paths, case, strict=True):
            Path(path).write_text(json.dumps(content))
        truth = COCO(paths[0])
        scorer = COCOeval(truth, truth.loadRes(paths[1]), iou_type, sigmas, use_area)
        scorer.evaluate()
        scorer.accumulate()
        scorer.summarize()
    return scorer.stats.tolist()


def compute_errors(document, results):
    """mmpose's EPE, AUC, NME by the box, and NME by the first two joints."""
    package = "mmpose.evaluation.functional"
    for name in ("mmpose.codecs.utils", f"{package}.mesh_eval"):  # not used by these functions
        sys.modules[name] = Mock()
    path = MMPOSE / "evaluation/functional/keypoint_eval.py"
    mmpose = runpy.run_path(str(path), run_name=f"{package}.keypoint_eval")
    annotations = document["annotations"]
    truth = np.reshape([annotation["keypoints"] for annotation in annotations], (-1, 17, 3))
    predicted = np.reshape([record["keypoints"] for record in results], (-1, 17, 3))
    arguments = predicted[..., :2], truth[..., :2], truth[..., 2] > 0
    box_sizes = [max(annotation["bbox"][2:]) for annotation in annotations]
    distances = np.linalg.norm(truth[:, 0, :2] - truth[:, 1, :2], axis=1)
    nme = [mmpose["keypoint_nme"](*arguments, np.c_[x, x]) for x in (box_sizes, distances)]
    values = mmpose["keypoint_epe"](*arguments), mmpose["keypoint_auc"](*arguments, 30), *nme
    return list(map(float, values))


def main():
    figures = {"errors": compute_errors(*make_single_instance_case(0))}
    for seed in (0, 1):
        case, sigmas = make_crowdpose_case(seed), read_sigmas("crowdpose")
        figures[f"crowdpose-{seed}"] = compute_stats(case, "keypoints_crowd", sigmas, False)
        case, sigmas = make_wholebody_case(seed), read_sigmas("coco_wholebody")
        figures[f"wholebody-{seed}"] = compute_stats(case, "keypoints_wholebody", sigmas)
        parts = "keypoints", *(f"keypoints_{x}" for x in ("foot", "face", "lefthand", "righthand"))
        pairs = zip(parts, np.split(sigmas, [17, 23, 91, 112]), strict=True)
        figures[f"wholebody-parts-{seed}"] = [compute_stats(case, *pair)[0] for pair in pairs]
    lines = (f"{json.dumps(name)}: {json.dumps(values)}" for name, values in figures.items())
    Path("../data/golden/scores.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
