version: 1
format: binaryproto
gzip: false
release: 0.1.0
dataset: DatumLmdbDataset
split: train
seed: 3
samples: 3
batch_size: 2
samples_per_file: 2
tops:
  data: [2, 3, 4]
  label: []
