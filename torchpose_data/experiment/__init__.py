"""Datasets and loaders described by a YAML file."""

from .model import Experiment, experiment_from, load_experiment

__all__ = ["Experiment", "experiment_from", "load_experiment"]
