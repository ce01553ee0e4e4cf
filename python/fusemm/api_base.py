"""`APIBase`, the check-compile-execute contract of every fusion class, and the types around it."""

import logging
import operator
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator
from typing import Any

from . import tensor_adapter
from .formats.dtypes import FP4, U8, dtype_name
from .formats.layouts import ceil_div
from .tensor_desc import TensorDesc, stride_order_of

__all__ = [
    "APIBase",
    "TensorDesc",
    "TupleDict",
    "ceil_div",
    "get_device_type",
    "is_power_of_2",
    "is_sm107_device",
    "warn_experimental_api_once",
]

_warned: set[str] = set()
_warned_lock = threading.Lock()


def is_power_of_2(n: int) -> bool:
    """Whether `n` is 1, 2, 4 and so on."""
    return n > 0 and n & (n - 1) == 0


def is_sm107_device() -> bool:
    """Whether the current GPU has compute capability 10.7."""
    return tensor_adapter.cuda_is_available() and tensor_adapter.get_compute_capability() == (10, 7)


def get_device_type() -> str:
    """Kept as cuDNN frontend has it, which knows only these two. `python -m fusemm info` says what the GPU is."""
    return "rubin" if is_sm107_device() else "blackwell"


def warn_experimental_api_once(logger: logging.Logger, api_name: str) -> None:
    """Logs that the API is experimental, the first time that a process names it."""
    with _warned_lock:
        if api_name in _warned:
            return
        _warned.add(api_name)
    logger.warning("%s is an experimental API", api_name)


def _reset_experimental_api_warning_registry() -> None:
    with _warned_lock:
        _warned.clear()


class TupleDict(dict[str, Any]):
    """A dict that iterates over its values and takes positions as indices, so that it unpacks like a tuple."""

    __slots__ = ("_order",)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.update(*args, **kwargs)
        self._order: Collection[str] = [*self.keys()]

    @classmethod
    def over(cls, blank: dict[str, None], values: dict[str, Any]) -> "TupleDict":
        """The keys of `blank`, with `values` filled in. Much quicker than the constructor."""
        result = dict.__new__(cls)
        result |= blank
        result |= values
        result._order = blank
        return result

    def __reduce__(self) -> Any:
        return TupleDict, (dict(self.items()),)

    def __iter__(self) -> Iterator[Any]:
        return (dict.__getitem__(self, key) for key in self._order)

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, int):
            if not 0 <= key < len(self._order):
                raise IndexError(f"index {key} is out of range for {len(self._order)} values")
            key = [*self._order][key]
        return dict.__getitem__(self, key)


def _require_one_of(found: Any, wanted: Any, message: str, same: Callable[[Any, Any], bool] = operator.eq) -> None:
    options = wanted if isinstance(wanted, list) else [wanted]
    if not any(same(found, option) for option in options):
        raise ValueError(f"{message}: expected {wanted}, got {found}")


def _same_dtype(a: Any, b: Any) -> bool:
    return a is b or (dtype_name(a) is not None and dtype_name(a) == dtype_name(b))


def _in_fp4_elements(
    name: str, shape: tuple[int, ...], stride: tuple[int, ...]
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """From a shape and strides that count bytes, each of which holds two elements along the contiguous axis."""
    if 1 not in stride:
        raise RuntimeError(f"{name} tensor holds packed FP4 but has no axis of stride 1: {stride}")
    packed = stride.index(1)
    shape = tuple(2 * extent if axis == packed else extent for axis, extent in enumerate(shape))
    stride = tuple(step if axis == packed else 2 * step for axis, step in enumerate(stride))
    return shape, stride


class APIBase(ABC):
    """The contract of a fusion's class: `check_support`, `compile`, and then `execute` any number of times.

    An instance is built from samples, of which it keeps only metadata. Data comes through `execute` alone. The methods
    with a leading underscore are cuDNN frontend's helpers for subclasses.
    """

    def __init__(self) -> None:
        self._is_supported = False
        self._kernel: Any = None
        self._compiled_kernel: Any = None
        self._interpret_uint8_as_fp4x2 = False
        self._logger = logging.getLogger(type(self).__name__)

    @abstractmethod
    def check_support(self) -> bool:
        """Returns True if the samples and options can be run, and raises otherwise."""

    @abstractmethod
    def compile(self) -> None:
        """Prepares the kernels, and sets `_compiled_kernel`."""

    @abstractmethod
    def execute(self, *args: Any, **kwargs: Any) -> Any:
        """Enqueues the work on the caller's buffers."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """`execute`, after `compile` if that has not run."""
        if self._compiled_kernel is None:
            self.compile()
        return self.execute(*args, **kwargs)

    def _ensure_support_checked(self) -> None:
        if not self._is_supported and not self.check_support():
            raise AssertionError(f"{type(self).__name__} does not support this configuration")

    def _get_default_stream(self, stream: Any) -> Any:
        if stream is not None:
            return stream
        return tensor_adapter.default_stream("torch" if "torch" in sys.modules else "unknown")

    def _make_tensor_desc(
        self, tensor: Any, name: str = "", interpret_uint8_as_fp4x2: bool | None = None, canonical: bool = False
    ) -> Any:
        if tensor is None:
            return None
        packed_bytes = self._interpret_uint8_as_fp4x2 if interpret_uint8_as_fp4x2 is None else interpret_uint8_as_fp4x2
        if isinstance(tensor, TensorDesc):
            shape = tensor.shape
            stride = tensor.stride
            device = tensor.device
            packed_bytes = packed_bytes or tensor.interpret_uint8_as_fp4x2
        else:
            shape = tensor_adapter.get_shape(tensor)
            stride = tensor_adapter.get_strides(tensor)
            device = tensor_adapter.get_device(tensor)
            stored = dtype_name(tensor.dtype)
            if stored == FP4 or (stored == U8 and packed_bytes):
                shape, stride = _in_fp4_elements(name, shape, stride)
        dtype = tensor.dtype
        if canonical:
            from .datatypes import _convert_to_cutlass_data_type

            dtype = _convert_to_cutlass_data_type(dtype)
            stride = tensor_adapter.canonicalize_unit_dim_strides(shape, stride)
        return TensorDesc(dtype, shape, stride, stride_order_of(shape, stride), device, packed_bytes, name)

    def _check_tensor_shape(self, tensor_or_shape: Any, shape: Any, name: str = "") -> Any:
        """Returns the shape, which must be `shape`, or one of them if that is a list. So for strides and dtypes."""
        if tensor_or_shape is None:
            return None
        is_tensor = hasattr(tensor_or_shape, "shape")
        found = self._make_tensor_desc(tensor_or_shape, name).shape if is_tensor else tuple(tensor_or_shape)
        _require_one_of(found, shape, f"{name} tensor shape mismatch")
        return found

    def _check_tensor_stride(
        self,
        tensor_or_stride: Any,
        stride: Any = None,
        stride_order: Any = None,
        name: str = "",
        extra_error_msg: str = "",
    ) -> Any:
        if tensor_or_stride is None:
            return None
        if hasattr(tensor_or_stride, "shape"):
            desc = self._make_tensor_desc(tensor_or_stride, name)
            found = desc.stride, desc.stride_order
        else:
            found = tuple(tensor_or_stride), stride_order_of([1] * len(tensor_or_stride), tensor_or_stride)
        for value, wanted in zip(found, (stride, stride_order), strict=True):
            if wanted is not None:
                _require_one_of(value, wanted, f"{name} tensor stride mismatch {extra_error_msg}".rstrip())
        return found

    def _check_dtype(self, tensor_or_dtype: Any, dtype: Any, name: str = "", extra_error_msg: str = "") -> Any:
        if tensor_or_dtype is None:
            return None
        is_dtype = dtype_name(tensor_or_dtype) and not hasattr(tensor_or_dtype, "device")
        found = tensor_or_dtype if is_dtype else getattr(tensor_or_dtype, "dtype", tensor_or_dtype)
        _require_one_of(found, dtype, f"{name} dtype mismatch {extra_error_msg}".rstrip(), _same_dtype)
        return found

    def _value_error_if(self, condition: bool, error_msg: str) -> None:
        if condition:
            raise ValueError(error_msg)

    def _not_implemented_error_if(self, condition: bool, error_msg: str) -> None:
        if condition:
            raise NotImplementedError(error_msg)

    def _runtime_error_if(self, condition: bool, error_msg: str) -> None:
        if condition:
            raise RuntimeError(error_msg)

    def _pad_tensor_to_ndim(self, tensor: Any, ndim: int, name: str = "") -> Any:
        while isinstance(tensor, TensorDesc) and tensor.ndim < ndim:
            tensor = tensor.unsqueeze(-1)
        return tensor_adapter.pad_to_ndim(tensor, ndim)

    def _unpad_tensor_to_ndim(self, tensor: Any, ndim: int, name: str = "") -> Any:
        while tensor is not None and len(tensor.shape) > ndim:
            self._value_error_if(
                tensor.shape[-1] != 1, f"{name} tensor of shape {tensor.shape} has more than {ndim} axes"
            )
            tensor = tensor.squeeze(-1)
        return tensor
