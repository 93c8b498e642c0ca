"""Caffe's LMDBs and list files as sources."""
