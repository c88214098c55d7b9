"""The manual's Sphinx settings: ``sphinx-build -W docs docs/_build``."""

import pathlib
import shutil

project = "jaxops"
author = "the jaxops authors"
extensions = ["myst_nb"]
exclude_patterns = ["_build"]
html_theme = "sphinx_book_theme"
html_title = "jaxops"
myst_heading_anchors = 3
nb_execution_mode = "off"  # The notebooks are stored with their outputs, and the tests run them.

# Sphinx reads only what is below this folder.
_docs = pathlib.Path(__file__).parent
(_docs / "notebooks").mkdir(exist_ok=True)
for _notebook in (_docs.parent / "notebooks").glob("*.ipynb"):
    shutil.copy(_notebook, _docs / "notebooks")

_CONTENTS = {
    "Manual": "api accelerate accuracy performance benchmark platforms porting "
    "architecture changelog",
    "Notebooks": "notebooks/tour notebooks/hologram notebooks/mri notebooks/particle_mesh "
    "notebooks/rotary notebooks/phase_retrieval notebooks/embedding notebooks/graph_attention",
}


def _adapt(app, page, source):
    """The pages are written to be read in the repository, so Sphinx's own needs are added here."""
    source[0] = source[0].replace("](../notebooks/", "](notebooks/")
    for caption, pages in _CONTENTS.items() if page == "index" else ():
        lines = "```{toctree}", ":hidden:", f":caption: {caption}", "", *pages.split(), "```"
        source[0] += "\n".join(["", *lines, ""])


def setup(app):
    app.connect("source-read", _adapt)
