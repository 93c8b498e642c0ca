import pytest

from tests.support import export_cases


@pytest.fixture(scope="package")
def sources(tmp_path_factory):
    return export_cases.write_sources(tmp_path_factory.mktemp("sources"))
