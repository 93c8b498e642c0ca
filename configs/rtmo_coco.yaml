# The data of RTMO on COCO, after mmpose's rtmo-s_8xb32-600e_coco-640x640. It differs from that:
# - Mixup blends in a second mosaic, by a weight near 0.5. mmpose's YOLOXMixUp blends in one image,
#   resized by 0.8 to 1.6.
# - A rotated box is the upright box around its corners; mmpose sets bbox_keep_corner=False.
# - Instances are dropped by Ultralytics' rule, and those with no joint in view stay. mmpose's
#   FilterAnnotations removes them, and rejects a sample that has none left.
# - There is no BatchSyncRandomResize of each batch to 480 to 800 pixels, and no mask of crowds in
#   the last 20 epochs.
# - Targets are padded lists in fractions of the input, not YOLOXPoseAnnotationProcessor's fields.
version: 1
seed: 0

dataset:
  type: InstanceDataset
  crop_size: [640, 640]   # height, width
  color: bgr
  data_dtype: uint8       # the network takes values from 0 to 255

train:
  source: ../data/coco/annotations/person_keypoints_train2017.json
  mixup_prob: 1
  scale_min: 0.75
  scale_max: 1.0
  unscaled_prob: 0
  max_rotate_degree: 10
  augment:
    - HSVJitter: {hue: 0.0278, saturation_shift: 30, value_shift: 30, channel_prob: 0.5}
val:
  source: ../data/coco/annotations/person_keypoints_val2017.json
  meta: true

loader:
  batch_size: 32
  schedule:
    580: {mosaic_prob: 0, mixup_prob: 0, scale_min: 1, max_rotate_degree: 0, shift_max: 0}
