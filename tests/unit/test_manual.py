"""The manual's links lead somewhere, and its settings load."""

import re
import tomllib

import pytest

from modelkiln.cli.words import PLUGINS
from modelkiln.config.load import load_project
from support.manual import commands
from support.workspace import CHECKOUT

PAGES = [CHECKOUT / "README.md", *sorted((CHECKOUT / "docs").glob("*.md"))]


def test_the_commands_are_found():
    assert {"doit -n 2", "doit gc --max-size 50GB", "modelkiln tabcompletion -s zsh", "doit list unet"} <= set(
        commands(CHECKOUT / "docs" / "commands.md")
    )


def test_the_settings_load(tmp_path):
    blocks = [block for page in PAGES for block in re.findall(r"```toml\n(.*?)```", page.read_text(), re.DOTALL)]
    assert len(blocks) > 3
    for block in blocks:
        (tmp_path / "modelkiln.toml").write_text(block)
        assert load_project(tmp_path, {}).models


@pytest.mark.parametrize("page", [*PAGES, CHECKOUT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_checkout_has_the_same_commands():
    assert tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["tool"]["doit"]["plugins"]["command"] == PLUGINS
