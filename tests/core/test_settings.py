import pytest

import torchpose_data as tpd
from tests.support.annotation_files import write_image
from torchpose_data.core.settings.docs import add_settings_to_docstring
from torchpose_data.core.settings.model import required, setting, settings_model


def test_docstring_lists_settings_with_inherited_descriptions():
    @settings_model
    class Base:
        stride: int = setting(8, "Pixels per cell.")
        source: str = required("The file.", kw_only=False)

    @settings_model
    class Derived(Base):
        stride: int = 4

    assert add_settings_to_docstring("Summary.\n\nReturns:\n    Nothing.", Derived) == (
        "Summary.\n\nArgs:\n    source: The file.\n    stride (default 4): Pixels per cell.\n\n"
        "Returns:\n    Nothing."
    )


def test_warning_is_attributed_to_the_calling_file(tmp_path):
    write_image(tmp_path / "a.jpg")
    source = tpd.Annotations.from_arrays([tmp_path / "a.jpg"], [[[[1, 1], [9, 9]]]], ["a", "b"])
    with pytest.warns(UserWarning, match="flip") as caught:
        tpd.TopDownDataset(source)
    assert caught[0].filename == __file__
