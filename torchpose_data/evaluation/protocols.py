"""The scoring rules that differ between benchmarks."""

from typing import Literal, NamedTuple

from ..core.errors import ConfigError, suggest_name
from ..datasets.pose import PoseDataset
from ..skeleton.presets import get_wholebody_parts
from .ground_truth import TrueInstances

ProtocolName = Literal["auto", "coco", "crowdpose", "wholebody", "mpii", "ultralytics"]


class Protocol(NamedTuple):
    """One benchmark's rules. The defaults are COCO's."""

    name: str
    description: str
    max_count: int = 20  # results in each image and class; at least 100 for boxes
    area_fraction: float | None = None  # of the box, replacing the annotated area
    # xtcocotools drops results with no positive joint score, and never raises `max_count`.
    is_xtcocotools: bool = False
    score_key: str = "score"
    pck_excluded: tuple[str, ...] = ()  # joints that the overall PCK excludes

    def adjust_truth(self, truth: TrueInstances) -> TrueInstances:
        """`truth` with the areas and the ignored instances of this protocol."""
        if self.area_fraction:
            truth = truth._replace(areas=truth.boxes[:, 2] * truth.boxes[:, 3] * self.area_fraction)
        if self.name == "crowdpose":
            truth = truth._replace(is_ignored=truth.is_ignored | truth.is_occluded)
        return truth


_BOX_AREA = "the area is 0.53 of the box"
_PROTOCOLS = (
    Protocol("coco", "pycocotools' rules"),
    Protocol(
        "crowdpose", f"{_BOX_AREA}; instances with num_keypoints 0 are ignored",
        area_fraction=0.53, is_xtcocotools=True,
    ),
    Protocol("wholebody", "xtcocotools' rules", is_xtcocotools=True, score_key="wholebody_score"),
    Protocol("mpii", "overall PCK excludes pelvis and thorax", pck_excluded=("pelvis", "thorax")),
    Protocol("ultralytics", f"300 results an image; in OKS, {_BOX_AREA}", 300, area_fraction=0.53),
)  # fmt: skip


def get_protocol(name: str, dataset: PoseDataset, has_joints: bool) -> Protocol:
    """The protocol called `name`. "auto" is that of the dataset's annotations."""
    protocols = {p.name: p for p in _PROTOCOLS if has_joints or p.name in ("coco", "ultralytics")}
    if not (has_joints and get_wholebody_parts(dataset.skeleton.stored)):
        protocols.pop("wholebody", None)
    if name == "auto":
        annotations = dataset.annotations
        return protocols.get(annotations.protocol if annotations else "coco", protocols["coco"])
    if not isinstance(name, str) or name not in protocols:
        raise ConfigError(
            f"protocol: {name!r:.80} does not apply to the {'joints' if has_joints else 'boxes'} "
            f"of {dataset.source!r}; {suggest_name(name, ['auto', *protocols])}"
        )
    return protocols[name]
