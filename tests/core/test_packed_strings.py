import pickle

import numpy as np
import pytest

from torchpose_data.core.packed_strings import PackedStrings

STRINGS = ["a.jpg", "", "größe/猫.png", "not utf-8 \udcff", "last"]


def test_indexing_matches_the_original_list():
    packed = pickle.loads(pickle.dumps(PackedStrings(iter(STRINGS))))
    assert list(packed) == STRINGS
    assert (packed[-1], packed[np.int64(2)], packed[1:4]) == ("last", STRINGS[2], STRINGS[1:4])


@pytest.mark.parametrize(("strings", "index"), [([], 0), (STRINGS, 5), (STRINGS, -6)])
def test_out_of_range_index_raises(strings, index):
    with pytest.raises(IndexError):
        PackedStrings(strings)[index]
