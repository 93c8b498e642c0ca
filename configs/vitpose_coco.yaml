# The data of ViTPose on COCO at 256 x 192, as in mmpose's td-hm_ViTPose-*_coco-256x192 configs.
# All of that pipeline is covered, and its numbers are TopDownDataset's defaults. The model, the
# optimiser and the schedule (210 epochs, 8 GPUs) are your training loop's. So is the flip test of
# the published scores: see tpd.flip_back.
version: 1
seed: 0

dataset:
  type: TopDownDataset
  crop_size: [256, 192]   # height, width
  target: udp
  stride: 4
  sigma: 2

train:
  source: ../data/coco/annotations/person_keypoints_train2017.json
val:
  source: ../data/coco/annotations/person_keypoints_val2017.json
  meta: true
  # The published scores are for a detector's boxes; without this line the true boxes are used.
  # boxes: ../data/coco/person_detection_results/COCO_val2017_detections_AP_H_56_person.json

loader:
  batch_size: 64
