"""docs/layers.md agrees with the registry. Run this module to regenerate its tables."""

import re
from pathlib import Path

from pyg_bound.lowering import supported_functions, supported_layers

PAGE = Path(__file__).parents[2] / "docs" / "layers.md"


def regenerated(text):
    before, _, after = re.split(r"<!-- generated -->\n|<!-- end -->", text)
    return f"{before}<!-- generated -->\n{supported_layers()}\n\n{supported_functions()}\n<!-- end -->{after}"


def test_the_page_matches_the_registry():
    text = PAGE.read_text(encoding="utf-8")
    assert text == regenerated(text), "run: python -m tests.lowering.test_page"


def test_the_example_runs(capsys):
    (snippet,) = re.findall(r"```python\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL)
    exec(snippet, {"__name__": __name__})
    assert "lin.weight" in capsys.readouterr().out


if __name__ == "__main__":
    PAGE.write_text(regenerated(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
