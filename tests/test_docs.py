import re
import runpy

import pytest
from launching import TESTS

from metrpo_tf.settings import CLASSES, SETTINGS

ROOT = TESTS.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def test_settings_page_is_up_to_date():
    expected = runpy.run_path(str(ROOT / "docs/reference.py"))["format_page"]()
    assert (ROOT / "docs/settings.md").read_text(encoding="utf-8") == expected, "Run `make docs`."


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_targets_exist(page):
    for path, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", page.read_text("utf-8")):
        target = page.parent / (path or page.name)
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_documented_settings_exist(page):
    names = re.findall(rf"\b({'|'.join(CLASSES)})\.([a-z_]+)\b", page.read_text("utf-8"))
    unknown = {f"{cls}.{name}" for cls, name in names if not hasattr(CLASSES[cls], name)}
    assert unknown - set(SETTINGS) <= {"TRPO.gamma"}  # The example of a wrong name.


def test_imports_follow_documented_layers():
    rows = re.findall(r"^\| (`.*?) \|", (ROOT / "docs/architecture.md").read_text("utf-8"), re.M)
    depth = {name: i for i, row in enumerate(rows) for name in re.findall(r"`(\w+)", row)}
    for path in (ROOT / "metrpo_tf").rglob("*.py"):
        package = path.relative_to(ROOT / "metrpo_tf").parts[0].removesuffix(".py")
        if package not in ("__init__", "protocols"):  # The interfaces name types from any layer.
            source = path.read_text("utf-8")
            imported = re.findall(r"(?:from|import) metrpo_tf(?:\.| import )(\w+)", source)
            assert [name for name in imported if depth[name] < depth[package]] == [], path
