"""Caffe's own files: databases, blobs, lists and nets."""
