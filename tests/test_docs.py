import re

import pytest

from support import ROOT

PAGES = ["budget", "jax", "metrics", "phases", "plan", "report", "rounds", "torch", "transformers"]


@pytest.mark.parametrize("page", PAGES)
def test_the_snippets_run_and_their_assertions_hold(page):
    snippets = re.findall(r"```python\n(.*?)```", (ROOT / f"docs/{page}.md").read_text(), re.DOTALL)
    assert snippets
    for snippet in snippets:
        exec(snippet, {})
