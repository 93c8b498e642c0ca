# Imported from layers.prototxt.
version: 1
dataset: {}
train:
  type: HeatmapDataset
  source: poses.txt
  root_img_dir: .
  cropsize: 36
  outsize: 16
  label_width: 4
  label_height: 4
  random_crop: true
  angle_max: 40
  flip_joint_labels: true
  dont_flip_first: true
  multfact: 1
  scale: 1
  segmentation: false
  sample_per_cluster: false
val:
  type: CenterNetDataset
  source: boxes.txt
  crop_size: [16, 16]
  stride: 4
  num_classes: 1
test:
  type: DatumLmdbDataset
  source: datums
  scale: 1
  mirror: false
  crop_size: 16
  mean_value: [100]
  force_color: false
  force_gray: false
loader:
  batch_size: 2
  shuffle: false
  drop_last: false
