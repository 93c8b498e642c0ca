version: 1
seed: 3
train: {type: CPMLmdbDataset, source: lmdb, crop_size_x: 16, crop_size_y: 16, stride: 4, target_dist: 0.04, center_perterb_max: 3}
train_annotations:
  {type: CPMDataset, source: set.json, skeleton: skeleton.yaml, crop_size_x: 16, crop_size_y: 16, stride: 4, target_dist: 0.04, center_perterb_max: 3}
loader: {batch_size: 2, num_workers: 0}
