"""Random annotations and results in the formats of COCO, CrowdPose and COCO-WholeBody.

`record_scores.py` imports this in the reference scorers' environment, so it needs only NumPy.
`RandomState` generates the same numbers in every NumPy version.
"""

import numpy as np

IMAGE_SIDE = 240
TWO_JOINTS = np.array([[100.0, 100], [100, 192]])  # `write_coco` gives it a box 100 pixels high
WHOLEBODY_COUNTS = {
    "keypoints": 17, "foot_kpts": 6, "face_kpts": 68, "lefthand_kpts": 21, "righthand_kpts": 21,
}  # fmt: skip


def make_sided_names(parts):
    return [f"{side}_{part}" for part in parts.split() for side in ("left", "right")]


COCO_NAMES = ["nose", *make_sided_names("eye ear shoulder elbow wrist hip knee ankle")]
CROWDPOSE_NAMES = [*COCO_NAMES[5:], "head", "neck"]


def make_result(points, image_id=1, score=1.0):
    keypoints = np.c_[points, np.ones(len(points))].ravel().tolist()
    return {"image_id": image_id, "category_id": 1, "keypoints": keypoints, "score": score}


def make_case(seed, names=COCO_NAMES, category_ids=(1,), joint_counts=None, noise=0.12):
    """Annotations with crowds and unlabelled instances, and results of every accuracy."""
    rng = np.random.RandomState(seed)
    image_ids = rng.permutation(200)[:25].tolist()
    annotations, results = [], []
    for image_id in image_ids:
        for _ in range(rng.randint(6)):
            side = rng.uniform(15, 160)
            box = [*rng.uniform(0, 60, 2), side, side]
            ids = {"image_id": image_id, "category_id": int(rng.choice(category_ids))}
            annotation = ids | {"id": len(annotations) + 1, "bbox": box, "area": side * side / 2}
            annotation["iscrowd"] = int(rng.rand() < 0.1)
            annotations.append(annotation)
            records = [
                ids
                | {"score": round(rng.rand(), 1), "bbox": abs(rng.normal(box, side / 15)).tolist()}
                for _ in range(rng.choice([0, 1, 2, 25], p=[0.1, 0.55, 0.3, 0.05]))
            ]
            for key, count in (joint_counts or {"keypoints": len(names)}).items():
                points = (box[:2] + rng.uniform(1, side, (count, 2))).round()
                flags = rng.randint(0, rng.choice([1, 2, 3], p=[0.2, 0.1, 0.7]), (count, 1))
                annotation[key] = np.c_[points * (flags > 0), flags].ravel().tolist()
                for record in records:
                    predicted = rng.normal(points, side * rng.uniform(0.005, noise))
                    scores = np.full(count, rng.rand() > 0.1)
                    record[key] = np.c_[predicted, scores].ravel().tolist()
            annotation["num_keypoints"] = int(np.count_nonzero(annotation["keypoints"][2::3]))
            results += records
    image = {"file_name": "blank.png", "width": IMAGE_SIDE, "height": IMAGE_SIDE}
    document = {
        "images": [image | {"id": image_id} for image_id in image_ids],
        "annotations": annotations,
        "categories": [{"id": id_, "name": str(id_), "keypoints": names} for id_ in category_ids],
    }
    return document, [results[index] for index in rng.permutation(len(results))]


def make_single_instance_case(seed):
    """One instance and one result in each image, which is how mmpose's error metrics pair them."""
    document, _ = make_case(seed)
    rng = np.random.RandomState(seed)
    by_image = {annotation["image_id"]: annotation for annotation in document["annotations"]}
    document["annotations"] = list(by_image.values())
    results = []
    for image_id, annotation in by_image.items():
        flags = np.r_[2, 2, rng.randint(0, 3, 15)][:, None]
        points = rng.randint(1, IMAGE_SIDE, (17, 2)) * (flags > 0)
        annotation.update(keypoints=np.c_[points, flags].ravel().tolist(), iscrowd=0)
        results.append(make_result(rng.normal(points, rng.uniform(1, 20)), image_id))
    return document, results


def make_crowdpose_case(seed):
    document, results = make_case(seed, CROWDPOSE_NAMES)
    for index, image in enumerate(document["images"]):
        image["crowdIndex"] = (0, 0.19, 0.2, 0.79, 0.8, 1)[index % 6]
    for annotation in document["annotations"]:
        annotation["num_keypoints"] = annotation["keypoints"][2::3].count(2)
        del annotation["area"]
    return document, results


def make_wholebody_case(seed):
    """With an odd seed, results have a score for each part and no box."""
    document, results = make_case(seed, joint_counts=WHOLEBODY_COUNTS, noise=0.03)
    rng = np.random.RandomState(seed)
    for record in results if seed % 2 else ():
        parts = "wholebody", "foot", "face", "lefthand", "righthand"
        record.update({f"{part}_score": rng.rand() for part in parts})
        del record["bbox"]
    return document, results
