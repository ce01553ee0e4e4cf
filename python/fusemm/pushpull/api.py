"""Checks the arguments of push and pull, and makes the outputs that were not given."""

from collections.abc import Sequence
from typing import Any

from ..formats.dtypes import F32, F64, dtype_name
from ..program.call import shape_mismatch
from ..tensor_adapter import adapter_for
from . import kernels
from .splines import Options

Array = Any
_BOUNDS = (
    "zero zeros",
    "replicate nearest border repeat",
    "dct1 mirror",
    "dct2 reflect",
    "dst1 antimirror",
    "dst2 antireflect",
    "dft wrap circular circulant",
    "nocheck",
)
_CODES: dict[Any, int] = {name: code for code, names in enumerate(_BOUNDS) for name in (code, *names.split())}


class _Call:
    def __init__(
        self, grid: Array, abs: bool = False, spline: int = 2, bound: str | int = "dct2", extrapolate: int = 1
    ) -> None:
        if not adapter_for(grid) or dtype_name(grid.dtype) not in (F32, F64):
            raise ValueError(f"grid must be an array of float32 or float64, got {getattr(grid, 'dtype', type(grid))}")
        self.grid, self.points, dims = grid, tuple(grid.shape[:-1]), grid.shape[-1] if len(grid.shape) else 0
        if not 1 <= dims <= min(3, len(self.points)):
            raise ValueError(
                f"grid shape mismatch: must be (*batch, *P, D), with D of 1 to 3 axes in P; got {tuple(grid.shape)}"
            )
        code = _CODES.get(bound.lower() if isinstance(bound, str) else bound)
        for name, value, allowed in (("spline", spline, range(8)), ("extrapolate", extrapolate, (1, 0, -1))):
            if value not in allowed:
                raise ValueError(f"{name} must be one of {', '.join(map(str, allowed))}; got {value!r}")
        if code is None:
            raise ValueError(f"bound must be 0 to 7 or one of {', '.join(' '.join(_BOUNDS).split())}; got {bound!r}")
        self.options, self.batch = Options(int(spline), code, int(extrapolate), bool(abs), dims), self.points[:-dims]

    def check(self, name: str, array: Array, shape: Sequence[int | None]) -> tuple[int, ...]:
        if adapter_for(array) is not adapter_for(self.grid) or array.dtype != self.grid.dtype:
            raise ValueError(
                f"{name} dtype mismatch: must be an array like grid, got {getattr(array, 'dtype', type(array))}"
            )
        if mismatch := shape_mismatch(tuple(array.shape), shape):
            raise ValueError(f"{name} {mismatch}")
        return tuple(array.shape)

    def field(self, name: str, array: Array, channels: int | None = None) -> tuple[int, ...]:
        shape = self.check(name, array, (*self.batch, *[None] * self.options.dims, channels))
        self.field_shape(shape[len(self.batch) : -1], 1, name)
        return shape

    def field_shape(self, spatial: Sequence[int], channels: int, name: str = "shape") -> tuple[int, ...]:
        spatial = tuple(spatial) if isinstance(spatial, Sequence) else (spatial,)
        if len(spatial) != self.options.dims or not all(hasattr(n, "__index__") and 0 < n < 2**29 for n in spatial):
            raise ValueError(f"{name} must have {self.options.dims} spatial extents, from 1 to 2^29; got {spatial}")
        return (*self.batch, *map(int, spatial), channels)

    def output(self, name: str, given: Array, shape: tuple[int, ...], added_to: bool = False) -> Array:
        if given is not None:
            self.check(name, given, shape)
            return given
        if hasattr(self.grid, "new_zeros"):
            return self.grid.new_zeros(shape) if added_to else self.grid.new_empty(shape)
        return self.grid.__array_namespace__().zeros(shape, dtype=self.grid.dtype)

    def run(self, kernel: Any, *arrays: Array) -> Any:
        return kernel(*arrays, self.grid, self.options, **kernels.geometry(self.points, self.options))

    def splat(self, kernel: Any, out: Array, shape: tuple[int, ...], *inputs: Array) -> Array:
        """A starting value that autodiff follows is added apart, since the kernel's gradient does not cover it."""
        target, adapter = self.output("out", out, shape, added_to=True), adapter_for(self.grid)
        if out is None or not (getattr(out, "requires_grad", False) or (adapter and adapter.functional)):
            return self.run(kernel, target, *inputs)
        out += self.run(kernel, self.output("out", None, shape, added_to=True), *inputs)
        return out


def pull(inp: Array, grid: Array, *, out: Array = None, **options: Any) -> Array:
    """Samples the field `inp` at `grid`."""
    call = _Call(grid, False, **options)
    return call.run(kernels.pull, call.output("out", out, (*call.points, call.field("inp", inp)[-1])), inp)


def push(inp: Array, grid: Array, shape: Sequence[int], *, out: Array = None, **options: Any) -> Array:
    """Splats the samples `inp` into a field of that spatial shape: the transpose of `pull`."""
    call = _Call(grid, False, **options)
    return call.splat(kernels.push, out, call.field_shape(shape, call.check("inp", inp, (*call.points, None))[-1]), inp)


def count(grid: Array, shape: Sequence[int], *, out: Array = None, **options: Any) -> Array:
    """`push` of ones."""
    call = _Call(grid, False, **options)
    return call.splat(kernels.count, out, call.field_shape(shape, 1))


def grad(inp: Array, grid: Array, *, abs: bool = False, out: Array = None, **options: Any) -> Array:
    """The field's spatial gradient at `grid`, as `(*batch, *P, C, D)`. `abs` drops each derivative's sign."""
    call = _Call(grid, abs, **options)
    return call.run(
        kernels.grad, call.output("out", out, (*call.points, call.field("inp", inp)[-1], grid.shape[-1])), inp
    )


def _backward(call: _Call, kernel: Any, out: Array, gout: Array, inp: Array, ginp: Array) -> tuple[Array, Array]:
    out = call.output("out", out, inp.shape, added_to=kernel is not kernels.push_backward)
    return call.run(kernel, out, call.output("gout", gout, call.grid.shape), inp, ginp)


def pull_backward(
    inp: Array, ginp: Array, grid: Array, *, out: Array = None, gout: Array = None, **options: Any
) -> tuple[Array, Array]:
    """From `ginp`, the gradient of the result, those of `inp` and of `grid`. So for the other backward passes."""
    call = _Call(grid, False, **options)
    call.check("ginp", ginp, (*call.points, call.field("inp", inp)[-1]))
    return _backward(call, kernels.pull_backward, out, gout, inp, ginp)


def push_backward(
    inp: Array, ginp: Array, grid: Array, *, out: Array = None, gout: Array = None, **options: Any
) -> tuple[Array, Array]:
    call = _Call(grid, False, **options)
    call.field("ginp", ginp, call.check("inp", inp, (*call.points, None))[-1])
    return _backward(call, kernels.push_backward, out, gout, inp, ginp)


def count_backward(ginp: Array, grid: Array, *, gout: Array = None, **options: Any) -> Array:
    call = _Call(grid, False, **options)
    call.field("ginp", ginp, 1)
    return call.run(kernels.count_backward, call.output("gout", gout, grid.shape), ginp)


def grad_backward(
    inp: Array, ginp: Array, grid: Array, *, abs: bool = False, out: Array = None, gout: Array = None, **options: Any
) -> tuple[Array, Array]:
    call = _Call(grid, abs, **options)
    call.check("ginp", ginp, (*call.points, call.field("inp", inp)[-1], grid.shape[-1]))
    return _backward(call, kernels.grad_backward, out, gout, inp, ginp)
