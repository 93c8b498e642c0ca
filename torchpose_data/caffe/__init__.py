"""Caffe's file formats, datasets, resampling and conversion tools."""
