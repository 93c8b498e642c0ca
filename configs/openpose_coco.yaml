# OpenPose's COCO recipe, from its own LMDB or from one made with:
#   torchpose-data build data/coco/annotations/person_keypoints_train2017.json data/coco/lmdb_train
#   torchpose-data build data/coco/annotations/person_keypoints_val2017.json data/coco/lmdb_val
# Paths are relative to this file. Override them with train.source=PATH.
version: 1
seed: 0

dataset:
  type: CPMLmdbDataset
  num_parts: 56           # 18 joints + 2 x 19 limbs
  np_in_lmdb: 17
  stride: 8
  crop_size_x: 368
  crop_size_y: 368
  sigma: 7
  target_dist: 0.6        # the main person's height, as a fraction of 368 pixels
  scale_prob: 1
  scale_min: 0.5
  scale_max: 1.1
  max_rotate_degree: 40
  center_perterb_max: 40
  flip_prob: 0.5

train:
  source: ../data/coco/lmdb_train
val:
  source: ../data/coco/lmdb_val

loader:
  batch_size: 10
