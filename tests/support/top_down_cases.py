"""A source whose joints and boxes a test sets itself."""

import numpy as np

import torchpose_data as tpd
from tests.support.synthetic import make_texture

TARGETS = ("udp", "msra", "dark", "simcc", "coordinates")
BODY = tpd.Skeleton(
    ["head", "left_hand", "right_hand", "hip", "left_foot", "right_foot"],
    limbs=[("head", "left_hand"), ("head", "right_hand"), ("left_foot", "right_foot")],
    upper=["head", "left_hand", "right_hand"],
    lower=["hip", "left_foot", "right_foot"],
)
POSE = np.array(
    [[60.3, 81.2, 41.7, 58.1, 72.6, 49.4], [22.1, 40.6, 47.2, 60.9, 90.4, 84.3], [2, 1, 2, 2, 2, 2]]
).T.copy()
BOX = (35, 15, 90, 95)  # x1, y1, x2, y2


class SingleInstanceSource(tpd.Source):
    """One image of 120 x 160 with one instance."""

    def __init__(self, joints=POSE, box=BOX, skeleton=BODY, image=None, origin=0.0):
        self.image = make_texture(np.random.default_rng(0), 120, 160) if image is None else image
        self.joints, self.box, self.skeleton, self.origin = joints, box, skeleton, origin

    def __len__(self):
        return 1

    def record(self, i):
        instances = tpd.Instances(np.array([self.joints]), self.box and np.array([self.box]))
        return tpd.Record(self.image, instances, origin=self.origin)


def get_ideal_outputs(batch):
    """What a perfect network would give for a batch."""
    return (batch.x, batch.y) if "x" in batch._fields else batch[1]
