# OpenPose's targets for other keypoints, here CrowdPose's 14, for an ImageNet backbone.
# For your own, change `images` and the sources, and delete `skeleton` to use your file's.
# Paths are relative to this file.
version: 1
seed: 0

dataset:
  type: CPMDataset
  skeleton: skeletons/crowdpose.yaml   # or a built-in's name, or inline: {joints: [...]}
  images: ../data/crowdpose/images
  stride: 8
  crop_size_x: 368
  crop_size_y: 368
  color: rgb
  pixel_mean: [0.485, 0.456, 0.406]
  pixel_std: [0.229, 0.224, 0.225]

train:
  source: ../data/crowdpose/crowdpose_train.json
  augment:
    - ColorJitter: {p: 0.5}
val:
  source: ../data/crowdpose/crowdpose_val.json

loader:
  batch_size: 10
