"""Rendering a `BatchPlan` on a device.

A worker packs the plan and the compressed bytes under each crop into one buffer (`packing`), and
the main process renders it (`renderer`). Only `renderer` and `kernels` import Triton.
"""
