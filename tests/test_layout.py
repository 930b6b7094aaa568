"""The limits that keep the project readable. import-linter holds the layers."""

import re

from tests.helpers import REPOSITORY

PACKAGE = REPOSITORY / "lerobot_like"
READING_PATH = ["training/**/*.py", "backends/*.py", "policies/*.py", "policies/common/**/*.py", "policies/act/**/*.py"]


def test_the_reading_path_stays_short():
    files = [path for pattern in READING_PATH for path in PACKAGE.glob(pattern)]
    assert 2000 < sum(len(path.read_text().splitlines()) for path in files) <= 4500
    assert len(list(PACKAGE.glob(READING_PATH[0]))) <= 14


def test_links_between_the_docs_lead_somewhere():
    for page in [*REPOSITORY.glob("*.md"), *REPOSITORY.glob("docs/*.md"), *REPOSITORY.glob("examples/*.md")]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name} links to {path}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                slugs = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
                assert anchor in slugs, f"{page.name} links to {path}#{anchor}"
