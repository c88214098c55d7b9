"""The generated parts of the README and the manual are current, and the README's example runs."""

import re

import pytest

import jaxops
from docs.generate import PAGES, ROOT, reference, refreshed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_generated_parts_are_current(page):
    text = page.read_text(encoding="utf-8")
    assert text == refreshed(text), "Run: python -m docs.generate"


def test_a_stale_part_is_written_anew():
    page = refreshed("Kept.\n<!-- generated: reference -->\nStale.\n<!-- end -->\n")
    assert page.startswith("Kept.") and "Stale." not in page and "rotate(x, z, *, pairs=" in page


def test_the_reference_has_every_public_function_and_class():
    listed = " ".join(reference.SECTIONS.values()).split()
    assert sorted(listed) == [name for name in jaxops.__all__ if not name.endswith("_p")]


def test_the_example_in_the_readme():
    readme, names = (ROOT / "README.md").read_text(encoding="utf-8"), {}
    exec(re.search(r"```python\n(.*?)```", readme, re.DOTALL)[1], names)
    assert names["slope"] == pytest.approx(-1.4382766)
    assert names["counts"].tolist() == [1000, 0]
