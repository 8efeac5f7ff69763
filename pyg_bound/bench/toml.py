"""Reads a suite's TOML, within limits."""

import re
import tomllib
from pathlib import Path
from typing import Any

MAX_BYTES = 1_000_000
#: tomllib's time and memory grow with the square of a dotted key's parts.
MAX_KEY_PARTS = 16
_KEY_PART = r"""\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+"""


def read_toml(path: Path) -> dict[str, Any]:
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"{path} is too large for a suite: the limit is {MAX_BYTES:,} bytes.")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8, which TOML requires; save it as UTF-8.") from error
    if re.search(f"(?:{_KEY_PART}){{{MAX_KEY_PARTS}}}", text):
        raise ValueError(f"{path} has a dotted name of more than {MAX_KEY_PARTS} parts, which is the limit.")
    try:
        return tomllib.loads(text)
    except RecursionError as error:
        raise ValueError(f"{path} nests its lists or tables too deeply.") from error
    except ValueError as error:
        # Escapes show up curly quotes and non-breaking spaces.
        place = re.search(r"\(at line (\d+), column \d+\)$", str(error))
        line = ": " + ascii(text.split("\n")[int(place[1]) - 1][:120]) if place else ""
        raise ValueError(f"{path} is not valid TOML: {error}{line}") from error
