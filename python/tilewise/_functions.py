"""From a traced graph's text to validated, differentiated functions."""

import ast
import functools

from tilewise import _core


@functools.lru_cache(maxsize=1024)
def load(text: str) -> _core.Functions:
    """The graph travels as text because an exported program can hold that. It is only parsed."""
    nodes, tensors, score, mask = ast.literal_eval(text)
    return _core.Functions(list(nodes), list(tensors), score, mask)
