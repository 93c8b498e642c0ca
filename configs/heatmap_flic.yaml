# Pfister's heatmap recipe on FLIC. Image paths are relative to each list; otherwise set
# `root_img_dir`.
version: 1
seed: 0

dataset:
  type: HeatmapDataset
  cropsize: 248
  outsize: 256
  label_width: 64
  label_height: 64
  random_crop: true       # also enables flips and rotation, except in `val`
  angle_max: 40
  flip_joint_labels: true
  dont_flip_first: true   # the head, then left and right in pairs
  multfact: 1             # 282 for the author's preprocessed lists, which hold fractions

train:
  source: ../data/flic/train_shuffle.txt
val:
  source: ../data/flic/test_shuffle.txt

loader:
  batch_size: 14
