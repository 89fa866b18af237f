from collections.abc import Callable
from types import ModuleType
from typing import Any

_Row = tuple[Any, ...]

class Functions:
    def __init__(self, nodes: list[Any], tensors: list[Any], score: int, mask: int, /) -> None: ...

class Library:
    def forward(
        self, qkv: _Row, settings: _Row, statistics: int, cache: _Row = (), /
    ) -> tuple[Any, Any, Any]: ...
    def backward(
        self,
        given: _Row,
        settings: _Row,
        wanted: _Row,
        /,
        targets: _Row = (),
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
    def forward_and_save(self, context: Any, call: tuple[_Row, bool], /, *inputs: Any) -> Any: ...
    def with_seed(self, settings: _Row, q: object, /) -> _Row: ...
    def save(
        self, context: Any, inputs: _Row, outputs: _Row, given: _Row, settings: _Row, /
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
        self, qkv: _Row, settings: _Row, return_lse: bool, cache: _Row, /
    ) -> tuple[Any, Any] | None: ...

def as_method(function: Callable[..., Any], /) -> Any: ...
def version() -> str: ...
def describe_system() -> dict[str, str]: ...
def check_device_errors() -> None: ...
def wait_for_default_stream(device: int, /) -> None: ...
