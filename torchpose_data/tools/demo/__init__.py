"""`demo`: generated scenes, and a directory of them that is ready for training."""

from .directory import time_loading, write_demo
from .scenes import write_lists, write_scenes

__all__ = ["time_loading", "write_demo", "write_lists", "write_scenes"]
