"""AP, AR, PCK and pixel error of results, for any skeleton and source."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any, Literal

import numpy as np
from torch.utils.data import Subset

from ..annotations.instances import ABSENT
from ..core.errors import ConfigError, DataError
from ..core.settings.warning import warn
from ..datasets.pose import PoseDataset
from ..datasets.unlabelled import ImageDataset
from ..inference.coco import get_stored_channels
from ..inference.oks import DEFAULT_SIGMA, find_sigmas
from ..skeleton.model import Skeleton
from ..skeleton.presets import COCO
from .ground_truth import GroundTruth, TrueInstances
from .matching import Matcher, get_group_keys
from .metrics import compute_crowd_level_aps, compute_joint_scores, compute_wholebody_aps
from .protocols import Protocol, ProtocolName, get_protocol
from .results import PredictedInstances, ResultList, Results
from .scores import Scores
from .ultralytics import convert_ultralytics_ids

Sigmas = float | Sequence[float] | np.ndarray | Mapping[str, float]

_AREA_RANGES = {"small": (0, 32**2), "medium": (32**2, 96**2), "large": (96**2, 1e10)}


def evaluate(
    dataset: PoseDataset | Subset[Any],
    results: Results,
    sigmas: Sigmas | None = None,
    *,
    pck_threshold: float | None = None,
    kind: Literal["keypoints", "boxes"] | None = None,
    protocol: ProtocolName = "auto",
    nme_joints: Sequence[str] | None = None,
) -> Scores:
    """Score results against a dataset's labels, by the rules of its benchmark.

    Args:
        dataset: the one that produced the results. Of a `Subset`, only its samples are scored.
        results: the records of `coco_results` or of Ultralytics: a list, a list for each rank, or
            a JSON file. Samples that a distributed sampler repeated count once.
        sigmas (default None): the OKS constants: one number, one for each joint of the
            annotations, or some by name. By default the skeleton's, or else the protocol's.
        pck_threshold (default None): the largest error that PCK accepts. By default, 0.05 of the
            box's longer side, or 0.5 of the head size if the annotations have it, as MPII's do.
        kind (default None): what to score. By default keypoints, or boxes if there are none.
        protocol (default "auto"): "coco", "crowdpose", "wholebody", "mpii" or "ultralytics".
            "auto" selects the source's own.
        nme_joints (default None): the two joints whose distance normalizes NME, such as the outer
            eye corners. By default the box's longer side does.

    Returns:
        `Scores`: `.ap`, `.ar`, `.pck` and `.median_error`, each also by joint; `.mean_error`,
        `.auc`, `.nme` and `.ap_by_part`.

    Example:
        >>> dataset = tpd.CenterNetDataset("demo/val.json", phase="test", meta=True)
        >>> batch, meta = next(iter(torch.utils.data.DataLoader(dataset, len(dataset))))
        >>> detections = tpd.decode_boxes(dataset, *batch[1:5], meta)
        >>> tpd.evaluate(dataset, tpd.coco_results(dataset, detections, meta)).ap > 0.9
        True
    """
    dataset, samples = _unwrap_subset(dataset)
    result_list = ResultList(results, dataset)
    result_list.validate_image_set()
    if dataset.annotations is not None:
        convert_ultralytics_ids(result_list, dataset.annotations)
    options: dict[str, Any] = {"pck_threshold": pck_threshold, "nme_joints": nme_joints}
    kind = _resolve_kind(kind, dataset, result_list, sigmas=sigmas, **options)
    rules = get_protocol(protocol, dataset, has_joints := kind == "keypoints")
    notes = [f"Protocol {rules.name}: {rules.description}."]
    ground_truth = GroundTruth(dataset)
    truth, predicted, image_count = _read_instances(
        ground_truth, samples, result_list, has_joints, notes
    )
    columns = []
    if has_joints:
        is_present = (truth.joints[..., 2] != ABSENT).any(0)
        columns = np.flatnonzero(is_present & (get_stored_channels(dataset) >= 0)).tolist()
    truth, predicted = truth.select_joints(columns), predicted.select_joints(columns)
    if has_joints:
        truth = rules.adjust_truth(truth)
    if truth.is_ignored.all():
        raise DataError(f"{dataset.source!r}: has no labels to score results against")
    summary = (
        f"{(~truth.is_ignored).sum():,} instances in {image_count:,} images; "
        f"{len(predicted.rows):,} results in {len(np.unique(predicted.images)):,} of them."
    )
    max_count = rules.max_count if has_joints else max(rules.max_count, 100)
    max_instances = np.unique(get_group_keys(truth)[~truth.is_ignored], return_counts=True)[1].max()
    ranked = result_list.rescore(predicted, rules.score_key) if rules.is_xtcocotools else predicted
    if count := len(predicted.rows) - len(ranked.rows):
        notes.append(f"{count:,} results have no joint with a positive score, and are dropped.")
    if max_instances > max_count and not rules.is_xtcocotools:
        notes.append(f"Up to {2 * max_instances} results an image count, instead of {max_count}.")
        max_count = 2 * int(max_instances)
    sigma_by_name = _resolve_sigmas(dataset.skeleton, sigmas, rules, columns, notes)
    matcher = Matcher(truth, ranked, np.array([*sigma_by_name.values()]), max_count)
    ap, ar = matcher.compute_ap()
    sizes = list(_AREA_RANGES)[has_joints:]
    by_size = {size: matcher.compute_ap(_AREA_RANGES[size]).mean(1).tolist() for size in sizes}
    names = list(sigma_by_name)
    fields = compute_joint_scores(matcher, names, rules, notes, **options) if has_joints else {}
    if rules.name == "wholebody":
        fields["ap_by_part"] = compute_wholebody_aps(
            matcher, predicted, result_list, dataset.skeleton.stored, names, max_count
        )
    elif rules.name == "crowdpose":
        fields["ap_by_part"] = compute_crowd_level_aps(matcher, ground_truth.crowd_indices)
    return Scores(
        kind, float(ap.mean()), float(ar.mean()), float(ap[0]), float(ap[5]),
        ap_by_size={size: means[0] for size, means in by_size.items()},
        ar_by_size={size: means[1] for size, means in by_size.items()},
        **fields, notes=(summary, *notes), protocol=rules.name,
    )  # fmt: skip


def _unwrap_subset(dataset: Any) -> tuple[PoseDataset, np.ndarray | None]:
    """The dataset inside any nested `Subset`s, and the selected sample indices; None for all."""
    if isinstance(dataset, Subset):
        inner, samples = _unwrap_subset(dataset.dataset)
        samples = np.arange(len(inner)) if samples is None else samples
        return inner, samples[np.fromiter(dataset.indices, np.int64)]
    if not isinstance(dataset, PoseDataset) or isinstance(dataset, ImageDataset):
        raise ConfigError(
            "dataset must be a labelled dataset or a Subset of one (of a loader, its `.dataset`); "
            f"got a {type(dataset).__name__}"
        )
    return dataset, None


def _resolve_kind(kind: Any, dataset: PoseDataset, results: ResultList, **options: Any) -> Any:
    kinds = ("keypoints", "boxes") if dataset.skeleton else ("boxes",)
    if kind not in (None, *kinds):
        raise ConfigError(f"kind must be {' or '.join(kinds)} for this dataset; got {kind!r:.80}")
    kind = kind or ("boxes" if results.records and not results.has_key("keypoints") else kinds[0])
    for name, value in options.items():
        if kind == "boxes" and value is not None:
            raise ConfigError(f"{name}: applies to joints, but boxes are scored; omit it")
    return kind


def _read_instances(
    ground_truth: GroundTruth, samples: np.ndarray | None, results: ResultList, has_joints: bool,
    notes: list[str],
) -> tuple[TrueInstances, PredictedInstances, int]:  # fmt: skip
    """The labels, unique results and image count of `samples`. Appends to `notes`."""
    dataset = ground_truth.dataset
    truth = ground_truth.instances
    images = ground_truth.image_indices
    predicted, repeat_count = results.read_unique(ground_truth.index_by_id, has_joints)
    if samples is not None:
        truth = ground_truth.select_samples(samples)
        images = ground_truth.sample_images[samples]
        is_selected = np.isin(predicted.images, images)
        box_indices = [results.records[row].get("box_index", -1) for row in predicted.rows]
        # `box_index` is a sample index only if this dataset produced the results.
        sample_images = dict(enumerate(ground_truth.sample_images.tolist()))
        if list(map(sample_images.get, box_indices)) == predicted.images.tolist():
            is_selected = np.isin(box_indices, samples)
        predicted = predicted.take(is_selected)
        notes.append(f"Only the Subset is scored; {(~is_selected).sum():,} results are outside it.")
    if dataset.annotations is not None:
        notes += [f"{note}." for note in dataset.annotations.notes if "`area`" in note]
    if not dataset.source.has_image_ids:
        notes.append("Each record of the LMDB counts as an image; annotations give COCO's own AP.")
    if results.is_class_agnostic and truth.classes.any():
        truth = truth._replace(classes=np.zeros_like(truth.classes))
        notes.append("The results have no categories, so all are scored as one.")
    if repeat_count:
        notes.append(f"{repeat_count:,} results were given twice, and count once.")
        if 3 * repeat_count > len(results.records):  # far more than a sampler's padding
            warn(f"{results.name}: {notes[-1]}")
    return truth, predicted, len(np.unique(images))


def _resolve_sigmas(
    skeleton: Skeleton, overrides: Any, rules: Protocol, columns: list[int], notes: list[str]
) -> dict[str, float]:
    """The sigma of each stored joint in `columns`, by name. Appends to `notes`."""
    if not columns:
        return {}
    stored = skeleton.stored
    if overrides is not None:
        overrides = overrides.tolist() if hasattr(overrides, "tolist") else overrides
        overrides = [overrides] * len(stored) if isinstance(overrides, Real) else overrides
        try:
            overrides = replace(skeleton, sigmas=overrides).sigmas
        except ConfigError as error:
            raise ConfigError(str(error).removeprefix("skeleton: ")) from None
    sigmas = {**find_sigmas(skeleton), **(overrides or {})}
    defaults, label = [DEFAULT_SIGMA] * len(stored), f"the default sigma of {DEFAULT_SIGMA}"
    if rules.name == "ultralytics" and len(stored) == len(COCO.stored):
        defaults, label = list(COCO.sigmas.values()), "COCO's sigmas, as Ultralytics does,"
    elif rules.name == "ultralytics":
        defaults, label = [1 / len(stored)] * len(stored), f"Ultralytics' sigma of 1/{len(stored)}"
    if count := sum(stored[k] not in sigmas for k in columns):
        notes.append(f"OKS uses {label} for {count} joints.")
    if count := len(stored) - len(columns):
        notes.append(f"{count} joints that the skeleton or the source lacks are not scored.")
    return {stored[k]: sigmas.get(stored[k], defaults[k]) for k in columns}
