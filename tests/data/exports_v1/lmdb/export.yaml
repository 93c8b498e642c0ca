version: 1
format: lmdb
gzip: false
release: 0.1.0
dataset: DatumLmdbDataset
split: train
seed: 3
samples: 3
batch_size: 2
samples_per_file: 3
tops:
  data: [2, 3, 4]
  label: []
