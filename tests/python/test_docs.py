import inspect
import re
from pathlib import Path

import tilewise

MANUAL = (Path(__file__).parents[2] / "docs" / "python.md").read_text()


def test_the_examples_run():
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL)), names)
    assert names["out"].shape == names["x"].shape


def test_every_keyword_is_in_the_manual():
    assert [
        name
        for name in inspect.signature(tilewise.attention).parameters
        if f"`{name}`" not in MANUAL and name != "features"
    ] == []
