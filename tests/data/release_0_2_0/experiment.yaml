version: 1
seed: 3
dataset: {}
loader: {batch_size: 2, num_workers: 0}
train: {type: CPMLmdbDataset, source: lmdb, crop_size: 16, stride: 4}
train_annotations: {type: CPMDataset, source: set.json, skeleton: skeleton.yaml, crop_size: 16, stride: 4}
val: {type: CPMDataset, source: single.json, skeleton: skeleton.yaml, crop_size: 16, stride: 4}
