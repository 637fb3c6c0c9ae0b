import re
from pathlib import Path

import pytest

from support import ROOT

pytestmark = pytest.mark.slow

SNIPPETS = {
    page.stem: snippets
    for page in sorted(ROOT.glob("docs/*.md"))
    if (snippets := re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))
}
#: The files that a page's snippets take the reader to have.
FILES = {
    "nsight": {
        "nsys.csv": "Total Time (ns),Name\n3000,gemm\n",
        "ncu.csv": '"ID","Kernel Name","gpu__time_duration.sum",'
        '"sm__throughput.avg.pct_of_peak_sustained_elapsed",'
        '"dram__throughput.avg.pct_of_peak_sustained_elapsed"\n'
        '"","","ns","%","%"\n"0","gemm","3000","80","10"\n',
    }
}


def test_each_framework_has_a_quick_start():
    assert {"lightning", "torch", "transformers", "jax"} <= SNIPPETS.keys()


@pytest.mark.parametrize("page", SNIPPETS)
def test_the_snippets_run_and_their_assertions_hold(page):
    for name, text in FILES.get(page, {}).items():
        Path(name).write_text(text)
    for snippet in SNIPPETS[page]:
        exec(snippet, {})
