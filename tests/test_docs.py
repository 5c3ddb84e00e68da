import re
import shlex
from pathlib import Path

import pytest

from pipeline.cli.flags import parse
from pipeline.cli.main import COMMANDS
from pipeline.settings.reference import reference

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_the_settings_reference_is_what_make_reference_writes():
    assert (ROOT / "docs/reference.md").read_text() == reference()
    assert "None" not in reference()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_commands_parse(page):
    for file, _, anchor in (link.partition("#") for link in re.findall(r"\]\((?!http)([^)]+)\)", page.read_text())):
        target = page.parent / (file or page.name)
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings], anchor
    for line in re.findall(r"^(?:\.venv/bin/)?dit (.*)", page.read_text(), re.MULTILINE):
        verb, *arguments = shlex.split(line, comments=True)
        parse(COMMANDS[verb], verb, arguments)
