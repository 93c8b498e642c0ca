version: 1
seed: 3
dataset: {}
loader: {batch_size: 2, num_workers: 0}
train:
  type: TopDownDataset
  source: [set.json, single.json]
  source_weights: [1, 1]
  val_fraction: 0.3
  crop_size: 16
  stride: 4
val:
  type: TopDownDataset
  source: [set.json, single.json]
  val_fraction: 0.3
  crop_size: 16
  stride: 4
