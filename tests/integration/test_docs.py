"""The manual's examples run as scripts, and its links resolve."""

import multiprocessing
import os
import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

from tests.support.paths import ROOT
from tests.support.synthetic import linux_only
from torchpose_data.cli.main import app
from torchpose_data.tools.demo import write_demo

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
BLOCK = re.compile(r"(<!-- not run -->\s*)?^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    return write_demo(tmp_path_factory.mktemp("docs") / "demo")


def parse_commands(script):
    lines = (shlex.split(line, comments=True) for line in script.replace("\\\n", " ").splitlines())
    return [words[1:] for words in lines if words[:1] == ["torchpose-data"]]


def generate_script(page):
    """The page's Python blocks, unguarded, with statements for its commands and files."""
    statements = []
    for is_skipped, language, text in BLOCK.findall(page.read_text(encoding="utf-8")):
        if language == "python":
            compile(text, page.name, "exec")
            if not is_skipped:
                statements.append(text)
        elif language == "sh" and not is_skipped:
            statements += [f"_run_command({arguments!r})" for arguments in parse_commands(text)]
        elif name := re.match(r"# (\S+\.(yaml|prototxt))\n", text):
            statements.append(f"_Path({name[1]!r}).write_text({text!r}, encoding='utf-8')")
    return "\n".join(statements)


def run_command(arguments):
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == 0, (arguments, result.output)


def run_script(path):
    """Like `python path`: the file is `__main__`, and no start method is set."""
    os.chdir(path.parent)
    multiprocessing.set_start_method(None, force=True)
    runpy.run_path(str(path), {"_run_command": run_command, "_Path": Path}, "__main__")


@pytest.mark.slow
@linux_only
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_examples_run_as_unguarded_script(page, demo, tmp_path):
    shutil.copytree(demo, tmp_path / "demo")
    for name in ("configs", "examples"):
        shutil.copytree(ROOT / name, tmp_path / name)
    script = tmp_path / "page.py"
    script.write_text(generate_script(page), encoding="utf-8")
    # The fork server has imported the package, which saves several seconds for each page.
    process = multiprocessing.get_context("forkserver").Process(target=run_script, args=(script,))
    process.start()
    process.join()
    assert process.exitcode == 0, f"see the traceback of {script} in the captured stderr"
    shutil.rmtree(tmp_path / "demo")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_link_targets_and_anchors_exist(page):
    prose = BLOCK.sub("", page.read_text(encoding="utf-8"))
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_index_links_every_page():
    index = ROOT / "docs/README.md"
    targets = re.findall(r"\]\(([^)#]+)", index.read_text(encoding="utf-8"))
    linked_pages = {index.parent / target for target in targets}
    assert set(ROOT.glob("docs/**/*.md")) - linked_pages == {index}
