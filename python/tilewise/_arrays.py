"""Attention on NumPy, CuPy, JAX and other DLPack arrays."""

import contextlib
import secrets
import sys
from collections.abc import Callable, Sequence
from typing import Any

from tilewise import _core
from tilewise._options import LSE, NO_STATISTICS, Cache, Masks, Options, settings_of

_DLPACK_GPU_TYPES = (2, 13)  # Device memory and managed memory.
_DEFAULT_STREAM = 1  # The legacy default stream, both to DLPack and to CUDA.
_ALREADY_ORDERED = -1  # To DLPack: the consumer runs on the producer's own stream.


def attention(
    q: Any,
    k: Any,
    v: Any,
    options: Options,
    return_lse: bool,
    masks: Masks | None,
    cache: Cache | None,
) -> tuple[Any, Any]:
    place = _Place(q, "q")
    if cache is not None and cache.new_k is not None:
        _require_writable(k, "k")
        _require_writable(v, "v")
    if options.dropout_p and options.dropout_seed is None:
        options = options._replace(dropout_seed=secrets.randbits(63))
    settings, statistics = settings_of(options, masks), LSE if return_lse else NO_STATISTICS
    out, lse, _ = place.run(_core.Library.forward, (q, k, v), settings, statistics, cache or ())
    return out, lse


def attention_backward(
    given: tuple[Any, ...], options: Options, masks: Masks | None, wanted: tuple[bool, ...]
) -> Any:
    return _Place(given[0], "q").run(
        _core.Library.backward, given, settings_of(options, masks), wanted
    )


def with_functions(masks: Masks, score_mod: object, mask_mod: object, _q: object) -> Masks:
    if score_mod is not None or mask_mod is not None:
        raise NotImplementedError("attention: score_mod and mask_mod need PyTorch tensors.")
    return masks


def stack(arrays: Sequence[Any]) -> Any:
    _require_array(arrays[0], "each part")
    return _namespace_of(arrays[0]).stack(arrays)


def merge(outs: Any, lses: Any, dtype: Any) -> Any:
    place = _Place(outs, "outs")
    like = outs if dtype is None else place.empty((1,), dtype)
    return place.run(_core.Library.merge, outs, lses, like)


def _require_writable(array: Any, name: str) -> None:
    _require_array(array, name)
    is_immutable = type(array).__module__.startswith("jax")
    if is_immutable or not getattr(getattr(array, "flags", None), "writeable", True):
        raise ValueError(f"attention: appending writes to {name}, but it is read-only.")


def _require_array(array: Any, name: str) -> None:
    if not hasattr(array, "__dlpack__"):
        raise TypeError(
            f"attention: {name} must be a PyTorch tensor or an array with __dlpack__, "
            f"but is {type(array).__name__}."
        )


class _Place:
    """q's library, device and stream: where a call's results are made and its work is queued."""

    def __init__(self, q: Any, name: str) -> None:
        _require_array(q, name)
        device_type, self._device_index = q.__dlpack_device__()
        self._on_gpu = device_type in _DLPACK_GPU_TYPES
        cupy: Any = sys.modules.get("cupy")
        self._is_cupy = cupy is not None and isinstance(q, cupy.ndarray)
        self._library: Any = cupy if self._is_cupy else _namespace_of(q)
        # CuPy has a current device, and the array API standard a keyword.
        self._scope = q.device if self._is_cupy else contextlib.nullcontext()
        self._where = {"device": q.device} if hasattr(q, "to_device") and not self._is_cupy else {}

    def empty(self, shape: tuple[int, ...], dtype: Any) -> Any:
        if isinstance(dtype, str):  # A library that has no bfloat16 widens float8 to float16.
            dtype = getattr(self._library, dtype, "float16" if dtype == "bfloat16" else dtype)
        with self._scope:
            return self._library.empty(shape, dtype=dtype, **self._where)

    def run(self, call: Callable[..., Any], *arguments: Any) -> Any:
        capsules: list[object] = []  # They keep their memory alive until the work is ordered.

        def export(array: Any, name: str) -> object:
            capsules.append(self._export(array, name))
            return capsules[-1]

        with self._scope:
            stream = (
                self._library.cuda.get_current_stream().ptr if self._is_cupy else _DEFAULT_STREAM
            )
            results = call(_core.Capsules(stream, export, self.empty), *arguments)
            if self._on_gpu and not self._is_cupy:
                # DLPack can make our stream wait for the library's, but not the reverse.
                _core.wait_for_default_stream(self._device_index)
        return results

    def _export(self, array: Any, name: str) -> object:
        _require_array(array, name)
        stream = None
        if array.__dlpack_device__()[0] in _DLPACK_GPU_TYPES:
            shares_stream = self._is_cupy and isinstance(array, self._library.ndarray)
            stream = _ALREADY_ORDERED if shares_stream else _DEFAULT_STREAM
        try:
            try:
                return array.__dlpack__(stream=stream, max_version=(1, 0))
            except TypeError:  # The library predates DLPack 1.0.
                return array.__dlpack__(stream=stream)
        except BufferError as error:
            raise TypeError(f"attention: cannot read {name} ({array.dtype}): {error}") from error


def _namespace_of(array: Any) -> Any:
    if hasattr(array, "__array_namespace__"):
        return array.__array_namespace__()
    return sys.modules[type(array).__module__.partition(".")[0]]
