"""The three formats in which stock Caffe reads finished blobs, behind one interface."""

from .binaryproto import BinaryprotoStore
from .hdf5 import Hdf5Store
from .lmdb import LmdbStore
from .store import Store

STORES: dict[str, type[Store]] = {
    "hdf5": Hdf5Store,
    "lmdb": LmdbStore,
    "binaryproto": BinaryprotoStore,
}
