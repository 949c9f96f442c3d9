"""The manual's examples run, and its links and paths lead somewhere."""

import re
from pathlib import Path

import pytest

import torch_clr as clr

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(page):
    return re.findall(r"(?ms)^```python\n(.*?)^```", page.read_text(encoding="utf-8"))


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text(encoding="utf-8"))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.stem)
def test_the_examples_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "example"}
    for block in blocks(page):
        exec(compile(block, str(page), "exec"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_and_commands_lead_somewhere(page):
    text = page.read_text(encoding="utf-8")
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)
    for folder, script, config in re.findall(r"-m (examples|experiments)\.(\w+) (\S*configs/\w+\.toml)", text):
        assert (ROOT / folder / f"{script}.py").exists() or script == "NAME"
        assert (ROOT / config).exists() or script == "NAME"


def test_the_map_names_real_files():
    paths = re.findall(r"`([\w/]+(?:\.py|/))`", (ROOT / "docs" / "map.md").read_text(encoding="utf-8"))
    assert len(paths) > 30
    assert [path for path in paths if not (ROOT / "torch_clr" / path).exists() and not (ROOT / path).exists()] == []


def test_the_reference_has_every_public_name():
    listed = set(
        re.findall(
            r"(?m)^::: torch_clr\.(\S+)", (ROOT / "docs" / "reference" / "python.md").read_text(encoding="utf-8")
        )
    )
    for name in set(clr.__all__) - listed:
        members = set(getattr(clr, name).__all__) - set(clr.__all__)
        assert {f"{name}.{member}" for member in members} <= listed
