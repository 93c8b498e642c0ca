"""The text format of Caffe's nets."""
