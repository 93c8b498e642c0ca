"""Every public name has a complete docstring, and the reference page matches it."""

import doctest
import inspect
import runpy
import typing

import numpy as np
import pytest
import torch

import torchpose_data as tpd
from tests.support.paths import ROOT
from torchpose_data.core.settings.docs import describe_settings
from torchpose_data.tools.demo import write_demo

NAMES = [name for name in tpd.__all__ if callable(getattr(tpd, name))]


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    return write_demo(tmp_path_factory.mktemp("help") / "demo")


@pytest.mark.parametrize("name", NAMES)
def test_docstring_documents_every_argument_and_the_return_value(name):
    member = getattr(tpd, name)
    text = inspect.getdoc(member)
    assert "docs/" not in text
    if inspect.isfunction(member):
        assert "\nReturns:" in text
        assert member.__annotations__["return"] is not typing.Any
    model = getattr(member, "settings_model", None)
    assert all(description for *_, description in (describe_settings(model) if model else ()))
    if inspect.isfunction(member) or model or hasattr(member, "_fields"):
        missing = [key for key in inspect.signature(member).parameters if f" {key}" not in text]
        assert not missing


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_docstring_example_runs(name, demo, tmp_path, monkeypatch):
    (tmp_path / "demo").symlink_to(demo)
    monkeypatch.chdir(tmp_path)
    namespace = {"tpd": tpd, "np": np, "torch": torch, "typing": typing}
    test = doctest.DocTestParser().get_doctest(getattr(tpd, name).__doc__, namespace, name, None, 0)
    failed, attempted = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(test)
    assert (failed, attempted > 0) == (0, True)


def test_reference_page_is_current():
    script = runpy.run_path(str(ROOT / "docs/write_reference.py"))
    page = script["PAGE"].read_text(encoding="utf-8")
    assert page == script["render_reference"](), "run python docs/write_reference.py"
    assert all(f"\n### {name}\n" in page for name in NAMES)


def test_repr_shows_phase_and_main_settings(open_any_dataset):
    dataset = open_any_dataset(phase="val")
    assert "phase='val'" in repr(dataset)
    assert " x 64 x 64 from " in repr(dataset)
