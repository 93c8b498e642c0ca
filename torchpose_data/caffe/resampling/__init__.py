"""The resampling passes of Caffe's data layers."""
