# The data of YOLO-pose on COCO, as in Ultralytics 8.4, for 100 epochs. The augmentation settings
# are the defaults. Each source may also be a YOLO data.yaml. `tpd.flatten_instances` turns a batch
# into what Ultralytics' loss takes.
version: 1
seed: 0

dataset:
  type: InstanceDataset
  crop_size: [640, 640]   # height, width

train:
  source: ../data/coco/annotations/person_keypoints_train2017.json
  mosaic_prob: 1
  scale_min: 0.5
  scale_max: 1.5
  shift_max: 0.1
  flip_prob: 0.5
  augment:
    - HSVJitter: {hue: 0.015, saturation_gain: 0.7, value_gain: 0.4}
val:
  source: ../data/coco/annotations/person_keypoints_val2017.json
  meta: true

loader:
  batch_size: 16
  schedule:
    90: {mosaic_prob: 0}   # the last 10 epochs
