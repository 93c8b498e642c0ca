"""The return value of `evaluate`, and its text table."""

import math
from dataclasses import dataclass, field

from ..core.errors import escape_text

_MAX_ROWS = 25


@dataclass(frozen=True, repr=False)
class Scores:
    """The scores of one set of results. Printed, it is a short table.

    A score is NaN if nothing is labelled that it could measure, as PCK is for boxes.

    Attributes:
        kind: "keypoints" or "boxes".
        ap: COCO's average precision, over the OKS (or IoU) thresholds 0.5 to 0.95.
        ar: the average recall over those thresholds.
        ap50: AP at the threshold 0.5 alone.
        ap75: AP at 0.75.
        ap_by_size: AP for "medium" and "large" instances, and for "small" boxes.
        ar_by_size: the same for AR.
        pck: the fraction of labelled joints whose error is within the threshold in `notes`.
        median_error: in the source images' pixels. A missed joint has an infinite error.
        ap_by_joint: by each joint's name, AP as if no other joint were labelled.
        ar_by_joint: the same for AR.
        pck_by_joint: by each joint's name.
        median_error_by_joint: by each joint's name.
        notes: what was scored, and with which constants.
        mean_error: mmpose's EPE: the mean error in pixels, over the joints that were predicted.
        auc: mmpose's AUC: the mean PCK at 0, 1.5, ... 28.5 pixels, averaged over the joints.
        nme: the mean error over the box's longer side, or over the distance of `nme_joints`.
        ap_by_part: COCO-WholeBody's "body", "foot", "face", "lefthand" and "righthand", or
            CrowdPose's "easy", "medium" and "hard" images. Empty for other protocols.
        protocol: the benchmark whose rules were applied.

    Example:
        >>> tpd.evaluate(tpd.CPMDataset("demo/val.json", phase="test"), []).pck_by_joint["nose"]
        0.0
    """

    kind: str
    ap: float
    ar: float
    ap50: float
    ap75: float
    ap_by_size: dict[str, float]
    ar_by_size: dict[str, float]
    pck: float = math.nan
    median_error: float = math.nan
    ap_by_joint: dict[str, float] = field(default_factory=dict)
    ar_by_joint: dict[str, float] = field(default_factory=dict)
    pck_by_joint: dict[str, float] = field(default_factory=dict)
    median_error_by_joint: dict[str, float] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    mean_error: float = math.nan
    auc: float = math.nan
    nme: float = math.nan
    ap_by_part: dict[str, float] = field(default_factory=dict)
    protocol: str = "coco"

    def __repr__(self) -> str:
        rows = [(f"all {self.kind}", self.ap, self.ar, self.pck, self.median_error)]
        by_joint = self.ap_by_joint, self.ar_by_joint, self.pck_by_joint, self.median_error_by_joint
        joints = list(self.pck_by_joint)
        notes = list(self.notes)
        if len(joints) > _MAX_ROWS:
            notes.append(f"Of the {len(joints)} joints, the 10 with the lowest PCK are shown.")
            labelled = (name for name in joints if not math.isnan(self.pck_by_joint[name]))
            joints = sorted(labelled, key=self.pck_by_joint.__getitem__)[:10]
        rows += [(escape_text(name), *(column[name] for column in by_joint)) for name in joints]  # type: ignore[misc]
        titles = ("AP", "AR", "PCK", "median px")[: 4 if self.kind == "keypoints" else 2]
        width = max(len(row[0]) for row in rows)
        lines = [" " * width + "".join(f"{title:>11}" for title in titles)]
        for name, *values in rows:
            cells = map(_format_cell, values[: len(titles)], (3, 3, 3, 2))
            lines.append(name.ljust(width) + "".join(f"{cell:>11}" for cell in cells))
        others = {"at 0.5": self.ap50, "at 0.75": self.ap75, **self.ap_by_size}
        for group in filter(None, (others, self.ap_by_part)):
            lines.append("AP " + ", ".join(f"{key} {_format_cell(group[key])}" for key in group))
        if self.kind == "keypoints":
            lines.append(
                f"Mean error {_format_cell(self.mean_error, 2)} px, AUC {_format_cell(self.auc)}, "
                f"NME {_format_cell(self.nme, 4)}"
            )
        return "\n".join([*lines, *map(escape_text, notes)])


def _format_cell(value: float, decimals: int = 3) -> str:
    return "-" if math.isnan(value) else "missed" if math.isinf(value) else f"{value:.{decimals}f}"
