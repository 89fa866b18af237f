import inspect
import re
from pathlib import Path

import pytest

import tilewise
from tilewise._keywords import FEATURES

DOCS = Path(__file__).parents[2] / "docs"
PAGES = {name: (DOCS / f"{name}.md").read_text() for name in ("python", "serving", "masks")}


@pytest.mark.parametrize("page", PAGES)
def test_the_examples_run(page):
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", PAGES[page], re.DOTALL)), names)
    assert abs(names["out"]).max() < 10


def test_every_keyword_is_in_the_manual():
    keywords = {*inspect.signature(tilewise.attention).parameters, *FEATURES} - {"features"}
    manual = "".join(PAGES.values())
    assert [name for name in keywords if f"`{name}`" not in manual] == []


def test_the_readmes_example_runs():
    names = {}
    readme = (Path(__file__).parents[2] / "README.md").read_text()
    exec(re.findall(r"```python\n(.*?)```", readme, re.DOTALL)[0], names)
    assert names["qkv"].grad.isfinite().all()
