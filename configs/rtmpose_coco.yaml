# The data of RTMPose on COCO at 256 x 192, as in mmpose's rtmpose-m_8xb256-420e_coco-256x192.
# Train for 420 epochs; the loader's schedule reduces the augmentation for the last 30. The model,
# the loss, the weights' moving average and the flip test (tpd.flip_back) are your training loop's.
# The colour changes have the recipe's ranges, but are computed in floating point, so their pixels
# are not mmpose's to the bit.
version: 1
seed: 0

dataset:
  type: TopDownDataset
  crop_size: [256, 192]   # height, width
  target: simcc
  split_ratio: 2
  sigma: [4.9, 5.66]      # x, y

train:
  source: ../data/coco/annotations/person_keypoints_train2017.json
  scale_min: 0.6
  scale_max: 1.4
  augment:
    - &hsv {HSVJitter: {hue: 0.0278, saturation_shift: 30, value_shift: 30, channel_prob: 0.5}}
    - Blur: {p: 0.1}
    - MedianBlur: {p: 0.1}
    - Erase: {size: [0.2, 0.4], p: 1}
val:
  source: ../data/coco/annotations/person_keypoints_val2017.json
  meta: true
  # The published scores are for a detector's boxes; without this line the true boxes are used.
  # boxes: ../data/coco/person_detection_results/COCO_val2017_detections_AP_H_56_person.json

loader:
  batch_size: 256
  schedule:
    390:
      shift_prob: 0
      scale_min: 0.75
      scale_max: 1.25
      max_rotate_degree: 60
      augment:
        - *hsv
        - Blur: {p: 0.1}
        - MedianBlur: {p: 0.1}
        - Erase: {size: [0.2, 0.4], p: 0.5}
