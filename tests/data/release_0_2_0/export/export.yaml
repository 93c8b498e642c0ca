version: 1
format: hdf5
gzip: true
release: 0.2.0
dataset: CPMLmdbDataset
split: train
seed: 3
samples: 2
batch_size: 2
samples_per_file: 2
tops:
  data: [6, 16, 16]
  label: [22, 4, 4]
