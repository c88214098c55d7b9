"""``python -m docs.generate`` brings the README, the manual and its plot up to date."""

from docs.generate import PAGES, plot, refreshed

for page in PAGES:
    page.write_text(refreshed(page.read_text(encoding="utf-8")), encoding="utf-8")
plot.draw()
