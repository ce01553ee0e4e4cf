"""`QuantizedTensor`: a weight's stored arrays, and how to read them."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar

from .._optional import when_imported
from .._typing import Array, FormatName
from . import arrays, conversions, trees
from .dtypes import U8
from .format import FORMATS, Encoding, Shape, format_named

_STATE_VERSION = 2  # Of a pickle. Version 1 has no number, and holds the constructor's arguments.
_CONSTRUCTOR = dataclasses.make_dataclass("Constructor", ["data", "scales", "format", "shape", "norm_const"])


class QuantizedTensor:
    """A frozen weight of shape `(N, K)` or `(E, N, K)`, whose elements are `(value - zero) * scale * tensor_scale`.

    Get one from `fusemm.quantize` or `from_parts`, and pass it to the layers in place of an array. It can be moved,
    sliced over its experts, copied, pickled and saved, and is a pytree in torch and JAX.

    The constructor takes `data` and `scales` of an MX or NVFP4 tensor as the fusions lay them out, and stands for
    `data * scales / norm_const`.
    """

    __module__ = "fusemm.quantization"  # Pickles, and torch's list of safe classes, go by this.
    # Lets `dataclasses.replace` and `dataclasses.fields` work on the constructor's arguments.
    __dataclass_fields__: ClassVar[dict[str, Any]] = _CONSTRUCTOR.__dataclass_fields__  # type: ignore[attr-defined]

    encoding: Encoding
    _arrays: dict[str, Array]
    _for_fusions: dict[str, Array]  # `data` and `scales`, once they were asked for.
    _folded: Array | None = None  # The copy that `scales` is a view of, until somebody writes into it.

    def __init__(self, data: Array, scales: Array, format: FormatName, shape: Shape, norm_const: float = 1.0) -> None:
        if not format_named(format).scale.in_atoms:
            raise ValueError(f"format {format!r} is none that the fusions take: use QuantizedTensor.from_parts")
        self.encoding = Encoding(format, norm_const=float(norm_const))
        self._for_fusions = {}
        if hasattr(data, "reshape"):
            self._arrays = conversions.from_fusions(self.encoding, data, scales, tuple(shape))
        else:  # A tree of something else, such as shardings.
            self._arrays = {"values": data, "scales": scales}

    @classmethod
    def from_parts(
        cls,
        format: FormatName,
        values: Array,
        scales: Array,
        zero_points: Array | None = None,
        tensor_scale: Array | float | None = None,
        *,
        group_size: int | None = None,
    ) -> "QuantizedTensor":
        """A weight from plain row-major arrays, as checkpoints store them. No number is rounded.

        The result shares the arrays' memory, except for the scales of the MX formats and NVFP4, which are rearranged.

        Args:
            format: The format's name.
            values: `(..., N, K)` in E4M3, or `(..., N, K / 2)` in uint8 with the first value in the low four bits.
            scales: One for each block: `(..., N, 1)` in "fp8_channel", `(..., ceil(N / 128), ceil(K / 128))` in
                "fp8_block", and otherwise `(..., N, groups)`. uint8 stands for E8M0.
            zero_points: For "int4": uint8, shaped like `scales`. Without them, every zero point is 8.
            tensor_scale: A further factor: one number, `(E,)`, or `(E, 2)` for the first and second half of N.
            group_size: For "int4", if it does not divide K. Otherwise the shape of `scales` gives it.

        Raises:
            ValueError: Naming the part that has a wrong shape, dtype, device or library.
        """
        given = {"values": values, "scales": scales, "zero_points": zero_points, "tensor_scale": tensor_scale}
        encoding, stored = conversions.from_checkpoint(format, given, group_size)
        return cls.from_stored(encoding, stored)

    def parts(self) -> dict[str, Array]:
        """The arrays that it has, bit for bit and contiguous: `from_parts(q.format, **q.parts())` is the same weight.

        A `norm_const` comes back as its inverse in `tensor_scale`. A `group_size` that the scales do not imply comes as
        an integer array on the host, so that safetensors can save the result as it is.
        """
        return conversions.to_checkpoint(self.encoding, self.stored())

    @classmethod
    def from_stored(cls, encoding: Encoding, stored: dict[str, Array]) -> "QuantizedTensor":
        """The inverse of `encoding` and `stored()`. It checks nothing: pytrees put anything in an array's place."""
        tensor = object.__new__(cls)
        tensor.encoding = encoding
        tensor._arrays = stored
        tensor._for_fusions = {}
        return tensor

    def stored(self) -> dict[str, Array]:
        """The arrays as the kernels read them, by the name of the part. In a stack, each has the experts first."""
        if self._folded is not None and conversions.was_written(self._folded, self._arrays):
            # The caller has changed `scales`, so the weight is what that copy says from here on.
            ones = arrays.full(self._folded, tuple(self._arrays["tensor_scale"].shape), 1.0)
            self._arrays = {**self._arrays, "scales": self._folded, "tensor_scale": ones}
            self._folded = None
        return self._arrays

    @property
    def format(self) -> str:
        """The format's name."""
        return self.encoding.format

    @property
    def shape(self) -> Shape:
        """`(N, K)` or `(E, N, K)`."""
        return self.encoding.shape_of(self._arrays["values"].shape)

    @property
    def ndim(self) -> int:
        """2 for a matrix, and 3 for a stack of experts."""
        return len(self.shape)

    @property
    def device(self) -> Any:
        """That of its arrays."""
        return getattr(self._arrays["values"], "device", "cpu")

    @property
    def nbytes(self) -> int:
        """The size of the stored arrays together."""
        return sum(arrays.byte_count(array) for array in self._arrays.values())

    @property
    def block_size(self) -> int:
        """How many values along K share a scale: the fusions' `sf_vec_size`, and the group size of "int4"."""
        return self.encoding.block[1] or self.shape[-1]

    @property
    def norm_const(self) -> float:
        """What `data * scales` is to be divided by."""
        return self.encoding.norm_const

    @property
    def data(self) -> Array:
        """The values, for the MX formats and NVFP4 as the fusions take them. It shares the stored memory."""
        format = FORMATS[self.format]
        values = self._arrays["values"]
        if not format.scale.in_atoms or not hasattr(values, "reshape"):
            return values
        return self._kept("data", lambda: conversions.values_for_fusions(values, format))

    @property
    def scales(self) -> Array:
        """The scales, for the MX formats and NVFP4 as the fusions take them. It shares the stored memory.

        A tensor scale that `quantize` chose is folded in, which makes a copy on first use; writing into that copy
        still changes the weight. A tensor scale that was given to `from_parts` is not: it is the fusion's `alpha`.
        """
        scales = self._arrays["scales"]
        if not FORMATS[self.format].scale.in_atoms or not hasattr(scales, "reshape"):
            return scales
        return self._kept("scales", self._scales_for_fusions)

    def _scales_for_fusions(self) -> Array:
        if not self.encoding.folds_tensor_scale:
            return conversions.scales_for_fusions(self._arrays["scales"])
        with arrays.counting_writes(self._arrays["scales"]):
            folded = conversions.folded_scales(self._arrays)
        if not arrays.is_traced(folded) and arrays.library_of(folded) in ("numpy", "torch"):
            self._folded = folded
        return conversions.scales_for_fusions(folded)

    def _kept(self, name: str, make: Callable[[], Array]) -> Array:
        """Made once, since callers hold on to its address and ask for it on every call."""
        if name in self._for_fusions:
            return self._for_fusions[name]
        array = make()
        if not arrays.is_traced(array):
            self._for_fusions[name] = array
        return array

    def to(self, device: Any, non_blocking: bool = False) -> "QuantizedTensor":
        """The same weight on another device. For JAX arrays, `device` may also be a sharding."""
        return self._map(lambda array: arrays.move(array, device, non_blocking))

    def __getitem__(self, experts: int | slice) -> "QuantizedTensor":
        """One expert as a matrix, or a slice of them. Consecutive experts share this tensor's memory."""
        if self.ndim != 3:
            raise IndexError(f"only a stack of experts can be indexed, and this tensor has shape {self.shape}")
        if not isinstance(experts, slice):
            is_integer = hasattr(experts, "__index__") and getattr(experts, "ndim", 0) == 0
            if not is_integer or isinstance(experts, bool):
                raise IndexError(f"index must be an integer or a slice, over the experts; got {experts!r}")
            # JAX would clamp it.
            if not arrays.is_traced(experts) and not -self.shape[0] <= experts < self.shape[0]:
                raise IndexError(f"expert {experts} is out of range for {self.shape[0]} experts")
        return self._map(lambda array: arrays.contiguous(array[experts, ...]))

    def _map(self, function: Callable[[Array], Array]) -> "QuantizedTensor":
        return self.from_stored(self.encoding, {name: function(array) for name, array in self.stored().items()})

    def __repr__(self) -> str:
        values = self._arrays["values"]
        if not getattr(values, "shape", None):
            return f"QuantizedTensor(format={self.format!r}, {self._arrays})"
        return f"QuantizedTensor(format={self.format!r}, shape={self.shape})"

    def __getstate__(self) -> dict[str, Any]:
        """Only arrays and built-in types, which `torch.load` takes with its defaults."""
        saved = dict(self.stored())
        dtypes = {}
        for name, array in self.stored().items():
            # `pickle.load` fails on torch's FP8 tensors, so they travel as bytes.
            if arrays.is_torch(array) and arrays.dtype_of(array).startswith("float8"):
                dtypes[name] = arrays.dtype_of(array)
                saved[name] = arrays.reinterpret(array, U8)
        return {"version": _STATE_VERSION, "encoding": self.encoding._asdict(), "arrays": saved, "dtypes": dtypes}

    def __setstate__(self, state: dict[str, Any]) -> None:
        version = state.get("version", 1)
        if version == 1:
            saved = QuantizedTensor(**state)
        elif version == _STATE_VERSION:
            stored = state["arrays"]
            retyped = {name: arrays.reinterpret(stored[name], dtype) for name, dtype in state["dtypes"].items()}
            saved = self.from_stored(Encoding(**state["encoding"]), stored | retyped)
        else:
            raise ValueError(f"this QuantizedTensor was saved in version {version} of the format: upgrade fusemm")
        format_named(saved.format)
        self.encoding = saved.encoding
        self._arrays = {name: _unpickled(array) for name, array in saved.stored().items()}
        self._for_fusions = {}


def _unpickled(array: Array) -> Array:
    """NumPy's pickles keep neither strides nor alignment."""
    return array.copy(order="C") if arrays.library_of(array) == "numpy" else array


when_imported("torch", lambda: trees.register_with_torch(QuantizedTensor))
when_imported("jax", lambda: trees.register_with_jax(QuantizedTensor))
