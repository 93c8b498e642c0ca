"""The datasets of Caffe's Data and DataHeatmap layers."""
