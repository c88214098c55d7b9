"""Writes the parts of the manual that come from docstrings and from measured results.

In a Markdown file, such a part stands between ``<!-- generated: NAME -->`` and ``<!-- end -->``.
"""

import pathlib
import re

from docs.generate import reference, tables

ROOT = pathlib.Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
_PARTS = {"reference": reference.markdown, **tables.TABLES}


def refreshed(text: str) -> str:
    """A page with its generated parts written anew."""
    return re.sub(
        r"^(<!-- generated: ([\w ]+) -->)$.*?^(<!-- end -->)$",
        lambda part: f"{part[1]}\n{_PARTS[part[2]]()}\n\n{part[3]}",
        text,
        flags=re.DOTALL | re.MULTILINE,
    )
