"""`PoseDataset`, which joins a source, a crop and a codec, and the presets over it."""
