version: 1
seed: 3
dataset: {}
loader: {batch_size: 2, num_workers: 0}
train: {type: CPMDataset, source: people.json, target_dist: 0.04, center_perterb_max: 3, crop_size: 16, stride: 4}
train_single: {type: SinglePersonCPMDataset, source: set.json, crop_size: 16, stride: 4}
train_centernet: {type: CenterNetDataset, source: set.json, flip_prob: 0.5, scale_max: 1.3, crop_size: 16, stride: 4}
train_heatmap: {type: HeatmapDataset, source: poses.txt, cropsize: 36, outsize: 16, label_width: 8, label_height: 8}
train_datum: {type: DatumLmdbDataset, source: lmdb, crop_size: 8, mirror: true}
