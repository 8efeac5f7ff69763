import csv
import os
import shutil
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

from tests.bench.leaderboard.helpers import HOSTILE, command

MAIN = "toy_eps0.02_flips0"


@pytest.fixture
def built(invented):
    assert command(invented, "build", "--headline", MAIN).exit_code == 0
    return invented


def test_output_does_not_depend_on_the_order_of_files(built, tmp_path):
    for number, path in enumerate(sorted((built / "entries").iterdir(), reverse=True)):
        path.rename(path.with_name(f"{number}.json"))
    written = command(built, "build", "--headline", MAIN, "--out", tmp_path / "again").output.splitlines()
    assert len(written) == 7
    for path in (tmp_path / "again").glob("*/*"):
        assert path.read_bytes() == (built / path.parent.name / path.name).read_bytes()
    assert f"Did you mean '{MAIN}'" in command(built, "build", "--headline", "toy_eps0.02_flip0").output


def test_names_stay_text_in_markdown(built):
    tokens = MarkdownIt().enable("table").parse((built / "tables" / "boards.md").read_text())
    lines = [[(part.type, part.content) for part in token.children] for token in tokens if token.type == "inline"]
    assert lines.count([("text", HOSTILE)]) == 2
    assert [("text", f"{HOSTILE}, eps = 0.02")] in lines
    assert "| sharp | 10.0 ± 0.0 | 16.0 ± 1.4 **(2)** | 17.0 ± 1.4 |" in (built / "tables" / "headline.md").read_text()


def test_names_stay_text_in_csv_and_svg(built):
    for name in ("boards.csv", "attacks.csv"):
        labels = {row["label"] for row in csv.DictReader((built / "tables" / name).read_text().splitlines())}
        assert "'" + HOSTILE.replace(";@", ";'@") in labels
    texts = [text.text for text in ElementTree.parse(built / "tables" / "headline.svg").iterfind(".//{*}text")]
    assert HOSTILE[:23] + "…" in texts


@pytest.fixture
def page(built):
    if (chromium := shutil.which("chromium") or shutil.which("chromium-browser")) is None:
        pytest.skip("Chromium is not on PATH")
    playwright = pytest.importorskip("playwright.sync_api")
    flags = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
    as_root, trouble = hasattr(os, "geteuid") and os.geteuid() == 0, []
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium, args=flags, chromium_sandbox=not as_root)
        page, address = browser.new_page(), (built / "site" / "index.html").as_uri()
        for event in ("pageerror", "dialog", "console"):
            page.on(event, lambda what: trouble.append(what))
        page.on("request", lambda request: request.url.startswith(address) or trouble.append(request.url))
        page.goto(address)
        yield page
        browser.close()
    assert not trouble


def test_the_site_in_a_browser(page):
    board = page.locator(".board:visible")

    def order():
        names = board.locator(".ranking tbody th").all_text_contents()
        assert board.locator(".chart span").all_text_contents() == names
        assert board.locator(".heat tbody th").all_text_contents() == names
        return names

    def sort(title):
        board.get_by_role("button", name=title).first.click()
        return order()

    assert order() == ["sharp", "structure-blind", "majority", HOSTILE]
    assert page.locator("img, .heat b").count() == 0
    assert sort("Clean") == [HOSTILE, "sharp", "structure-blind", "majority"]
    assert sort("Clean") == ["majority", "structure-blind", "sharp", HOSTILE]
    assert sort("Tightness")[-1] == sort("Tightness")[-1] == "majority"
    assert sort("Defense")[1:] == ["majority", "sharp", "structure-blind"]
    assert board.locator(".heat tr", has_text="sharp").locator("td").all_text_contents() == ["10", "–", "18", "10"]

    board.locator(".ranking").get_by_role("link", name="sharp").click()
    assert "clean 10.0%, attacked 17.0%, verified 18.0%" in board.locator("details[open]").inner_text()

    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    page.get_by_label("Dataset").select_option(label=HOSTILE)
    assert board.locator("h2").text_content() == f"{HOSTILE}, eps = 0.02"
    page.get_by_label("Threat").select_option(label="flips of 5% of the edges")
    page.reload()
    assert board.locator("h2").text_content() == f"{HOSTILE}, flips of 5% of the edges"
