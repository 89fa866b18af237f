"""Attention on NumPy, CuPy, JAX and other DLPack arrays."""

import contextlib
import numbers
import secrets
import sys
from collections.abc import Callable, Sequence
from typing import Any

from tilewise import _core
from tilewise._options import FIRST_ARRAY, Options, output_shape, statistics_shape

_DLPACK_GPU_TYPES = (2, 13)  # Device memory and managed memory.
_DEFAULT_STREAM = 1  # The legacy default stream, both to DLPack and to CUDA.
_ALREADY_ORDERED = -1  # To DLPack: the consumer runs on the producer's own stream.


def attention(q: Any, k: Any, v: Any, options: Options, return_lse: bool) -> tuple[Any, Any]:
    place = _Place(q)
    _require_array(v, "v")
    if options.dropout_p and options.dropout_seed is None:
        options = options._replace(dropout_seed=secrets.randbits(31))
    out = place.empty(output_shape(q.shape, v.shape), q.dtype)
    lse = place.empty(statistics_shape(q.shape, options), place.real) if return_lse else None
    arrays = {"q": q, "k": k, "v": v, "out": out, "lse": lse, "lse_residual": None}
    place.run(_core.Library.forward, arrays, options)
    return out, lse


def attention_backward(
    saved: Sequence[Any], grad_out: Any, grad_lse: Any, options: Options
) -> tuple[Any, ...]:
    """`saved` is (q, k, v, out, lse)."""
    arrays = dict(zip(("q", "k", "v", "out", "lse"), saved, strict=True))
    place = _Place(arrays["q"])
    gradients = {f"grad_{name}": place.empty_like(arrays[name], name) for name in "qkv"}
    gradients["grad_sinks"] = None
    if options.sinks is not None:
        gradients["grad_sinks"] = place.empty_like(options.sinks, "sinks", place.real)
    arrays |= {"lse_residual": None, "grad_out": grad_out, "grad_lse": grad_lse}
    place.run(_core.Library.backward, arrays | gradients | {"delta": None}, options)
    return tuple(gradients.values())


def _require_array(array: Any, name: str) -> None:
    if not hasattr(array, "__dlpack__"):
        raise TypeError(
            f"attention: {name} must be a PyTorch tensor or an array with __dlpack__, "
            f"but is {type(array).__name__}."
        )


class _Place:
    """q's library, device and stream: where a call's results are made and its work is queued."""

    def __init__(self, q: Any) -> None:
        _require_array(q, "q")
        device_type, self._device_index = q.__dlpack_device__()
        self._on_gpu = device_type in _DLPACK_GPU_TYPES
        cupy: Any = sys.modules.get("cupy")
        self._is_cupy = cupy is not None and isinstance(q, cupy.ndarray)
        self._library: Any = cupy if self._is_cupy else _namespace_of(q)
        # CuPy has a current device, and the array API standard a keyword.
        self._scope = q.device if self._is_cupy else contextlib.nullcontext()
        self._where = {"device": q.device} if hasattr(q, "to_device") and not self._is_cupy else {}
        is_double = q.dtype == self._library.float64
        self.real = self._library.float64 if is_double else self._library.float32

    def empty(self, shape: Sequence[int], dtype: Any) -> Any:
        with self._scope:
            return self._library.empty(tuple(shape), dtype=dtype, **self._where)

    def empty_like(self, array: Any, name: str, dtype: Any = None) -> Any:
        _require_array(array, name)
        return self.empty(array.shape, array.dtype if dtype is None else dtype)

    def run(self, call: Callable[..., None], arrays: dict[str, Any], options: Options) -> None:
        capsules: list[object] = []  # They keep their memory alive until the work is ordered.

        def export(array: Any, name: str) -> Any:
            capsules.append(None if array is None else self._export(array, name))
            return capsules[-1]

        def allocate_workspace(size: int) -> object:
            return export(self.empty([(size + 3) // 4], self._library.int32), "workspace")

        with self._scope:
            options = self._with_seed_array(options)
            names = Options._fields[FIRST_ARRAY:]
            exported = {name: export(getattr(options, name), name) for name in names}
            tensors = tuple(export(array, name) for name, array in arrays.items())
            stream = (
                self._library.cuda.get_current_stream().ptr if self._is_cupy else _DEFAULT_STREAM
            )
            call(_core.Capsules(stream, allocate_workspace), tensors, options._replace(**exported))
            if self._on_gpu and not self._is_cupy:
                # DLPack can make our stream wait for the library's, but not the reverse.
                _core.wait_for_default_stream(self._device_index)

    def _with_seed_array(self, options: Options) -> Options:
        if not isinstance(options.dropout_seed, numbers.Integral):
            return options
        state = self._library.asarray([int(options.dropout_seed)] * 2, **self._where)
        return options._replace(dropout_seed=state)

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
