"""What the site's strict build does not check. `test_install` runs the manual's examples."""

import re

import pytest

import hal
import hal.plugin
import hal.testing
from support.processes import TESTS

ROOT = TESTS.parent
API_PAGES = [ROOT / "docs/api.md", *ROOT.glob("docs/api/*.md")]


def links_of(page):
    """Each relative link, as the path that it leads to and its anchor."""
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.S)
    links = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose)
    return [(page.parent / (file or page.name), anchor) for file, anchor in links]


def anchors_of(page):
    """As GitHub makes them."""
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.S)
    headings = re.findall(r"^#+ (.*)", prose.lower(), re.M)
    return [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


def names_in_the_api_reference():
    return {name for page in API_PAGES for name in re.findall(r"^::: (.+)", page.read_text(), re.M)}


@pytest.mark.parametrize("name", ["README.md", "CONTRIBUTING.md"])
def test_every_link_from_outside_the_site_leads_to_a_file_and_a_heading(name):
    for target, anchor in links_of(ROOT / name):
        assert target.exists()
        assert not anchor or anchor in anchors_of(target)


def test_the_readme_links_every_page():
    pages = set(ROOT.glob("docs/**/*.md")) - {ROOT / "docs/index.md", *ROOT.glob("docs/api/*.md")}
    linked = {target for target, _ in links_of(ROOT / "README.md")}
    assert (pages | {ROOT / "CONTRIBUTING.md"}) - linked == set()


def test_the_api_reference_has_every_public_name():
    public = {f"hal.{name}" for name in hal.__all__}
    for module in hal.plugin, hal.testing:
        # What `hal` exports too is shown under that name.
        own = (n for n in module.__all__ if getattr(module, n) is not getattr(hal, n, None))
        public |= {f"{module.__name__}.{name}" for name in own}
    roles = {f"{role.__module__}.{role.__name__}" for role in hal.plugin.HookSpecs.__bases__}
    assert names_in_the_api_reference() == public | roles
