from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

from tilewise._options import Cache

_Row = tuple[Any, ...]

class Functions:
    def __init__(self, nodes: list[Any], tensors: list[Any], score: int, mask: int, /) -> None: ...

class Library:
    def forward(
        self, qkv: _Row, settings: _Row, statistics: int, cache: Cache | None = None, /
    ) -> tuple[Any, Any, Any]: ...
    def backward(
        self,
        given: _Row,
        settings: _Row,
        wanted: _Row,
        /,
        targets: Sequence[Any] | None = None,
        with_delta: bool = False,
    ) -> list[Any]: ...
    def merge(self, outs: object, lses: object, like: object, /) -> tuple[Any, Any]: ...

class Capsules(Library):
    def __init__(
        self,
        stream: int,
        export: Callable[[Any, str], object],
        allocate: Callable[[tuple[int, ...], Any], object],
        /,
    ) -> None: ...

class Torch(Library):
    def __init__(self, torch: ModuleType, draw_state: Callable[[Any], Any], /) -> None: ...
    def is_direct(self, tensors: _Row, settings: _Row, /) -> bool: ...
    def forward_and_save(
        self, context: Any, settings: _Row, return_lse: bool, /, *inputs: Any
    ) -> Any: ...
    def with_seed(self, settings: _Row, q: object, /) -> _Row: ...
    def save(
        self, context: Any, inputs: _Row, outputs: _Row, settings: _Row, drawn: object = None, /
    ) -> None: ...

class Eager:
    def __init__(
        self,
        torch: Torch,
        apply: Callable[..., Any],
        dispatch_backward: Callable[[_Row, _Row, _Row], list[Any]],
        /,
    ) -> None: ...
    def differentiate(self, context: Any, grad_out: Any, grad_lse: Any = None, /) -> _Row: ...
    def attend(
        self, qkv: _Row, settings: _Row, return_lse: bool, cache: Cache | None, /
    ) -> tuple[Any, Any] | None: ...

def version() -> str: ...
def describe_system() -> dict[str, str]: ...
def check_device_errors() -> None: ...
def wait_for_default_stream(device: int, /) -> None: ...
