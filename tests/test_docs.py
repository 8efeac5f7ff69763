"""Every Python block of each page runs, in order, and its links lead somewhere."""

import re
import runpy
from importlib import import_module
from pathlib import Path

import pytest

from pyg_bound.lowering.registry import LAYERS

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


@pytest.fixture(autouse=True)
def _contained(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    layers = dict(LAYERS)
    yield
    LAYERS.clear()
    LAYERS.update(layers)


@pytest.mark.parametrize("page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name)
def test_the_snippets_run(page, tmp_path):
    script = tmp_path / "page.py"
    script.write_text("\n".join(BLOCK.findall(page.read_text())))
    assert runpy.run_path(str(script))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", BLOCK.sub("", page.read_text()))
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/*.py")), ids=lambda example: example.name)
def test_the_examples_run(example, capsys):
    runpy.run_path(str(example), run_name="__main__")
    assert capsys.readouterr().out


API = dict(re.findall(r"^## `(.*?)`\n(.*?)(?=^## |\Z)", (ROOT / "docs/api.md").read_text(), re.MULTILINE | re.DOTALL))


@pytest.mark.parametrize("module", API)
def test_the_api_page_lists_exactly_the_public_names(module):
    first_cells = "".join(re.findall(r"^\|(.*?)\| ", API[module], re.MULTILINE))
    assert set(re.findall(r"`(\w+)", first_cells)) == set(import_module(module).__all__)
