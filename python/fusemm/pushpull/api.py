"""The functions of push and pull: each checks its arguments, makes the outputs that were not given, and launches."""

from collections.abc import Sequence
from typing import Any

from .._typing import Array
from ..raw.api import Kernel
from ..tensor_adapter import is_jax_array, is_torch_tensor
from . import kernels
from .checks import Sampling, Shape


def _output(sampling: Sampling, name: str, given: Array, shape: Shape, *, added_to: bool = False) -> Array:
    """The array that a kernel writes: the given one, or a new one."""
    grid = sampling.grid
    if given is None:
        if is_torch_tensor(grid):
            from ..engine import torch_routes
            from ..tensor_adapter import torch_gate

            if torch_gate.is_transformed():
                return torch_routes.zeros_beside(shape, grid.dtype, sampling.arrays)
            return grid.new_zeros(shape) if added_to else grid.new_empty(shape)
        return grid.__array_namespace__().zeros(shape, dtype=grid.dtype)
    sampling.check(name, given, shape)
    if is_jax_array(given) and not added_to:
        return _output(sampling, name, None, shape)  # Nothing depends on its values, so no derivative does.
    return given


def _launch(kernel: Kernel, sampling: Sampling, *arrays: Array) -> Any:
    geometry = kernels.geometry(sampling.points, sampling.options)
    return kernel(*arrays, sampling.grid, sampling.options, **geometry)


def _splat(kernel: Kernel, sampling: Sampling, out: Array, shape: Shape, *inputs: Array) -> Array:
    """A starting value that autodiff follows is added apart, since the kernel's gradient does not cover it."""
    target = _output(sampling, "out", out, shape, added_to=True)
    if not (getattr(out, "requires_grad", False) or is_jax_array(out)):
        return _launch(kernel, sampling, target, *inputs)
    zeros = _output(sampling, "out", None, shape, added_to=True)
    out += _launch(kernel, sampling, zeros, *inputs)
    return out


def pull(
    inp: Array, grid: Array, *, out: Array = None, spline: int = 2, bound: str | int = "dct2", extrapolate: int = 1
) -> Array:
    """Samples the field `inp` at `grid`, and returns the samples, `(*batch, *P, C)`.

    `help(fusemm.pushpull)` describes the options, which all its functions share.
    """
    sampling = Sampling(grid, spline, bound, extrapolate)
    channels = sampling.check_field("inp", inp)
    out = _output(sampling, "out", out, (*sampling.points, channels))
    return _launch(kernels.pull, sampling, out, inp)


def push(
    inp: Array,
    grid: Array,
    shape: int | Sequence[int],
    *,
    out: Array = None,
    spline: int = 2,
    bound: str | int = "dct2",
    extrapolate: int = 1,
) -> Array:
    """Splats the samples `inp` into a field of that spatial shape, and returns it. This is the transpose of `pull`."""
    sampling = Sampling(grid, spline, bound, extrapolate)
    channels = sampling.check_samples("inp", inp)
    return _splat(kernels.push, sampling, out, sampling.field_shape(shape, channels), inp)


def count(
    grid: Array,
    shape: int | Sequence[int],
    *,
    out: Array = None,
    spline: int = 2,
    bound: str | int = "dct2",
    extrapolate: int = 1,
) -> Array:
    """`push` of ones: a field of one channel, with the weight that each voxel receives."""
    sampling = Sampling(grid, spline, bound, extrapolate)
    return _splat(kernels.count, sampling, out, sampling.field_shape(shape, channels=1))


def grad(
    inp: Array,
    grid: Array,
    *,
    abs: bool = False,
    out: Array = None,
    spline: int = 2,
    bound: str | int = "dct2",
    extrapolate: int = 1,
) -> Array:
    """The field's spatial gradient at `grid`, as `(*batch, *P, C, D)`. `abs` drops each derivative's sign."""
    sampling = Sampling(grid, spline, bound, extrapolate, abs)
    channels = sampling.check_field("inp", inp)
    out = _output(sampling, "out", out, (*sampling.points, channels, sampling.dims))
    return _launch(kernels.grad, sampling, out, inp)


def pull_backward(
    inp: Array,
    ginp: Array,
    grid: Array,
    *,
    out: Array = None,
    gout: Array = None,
    spline: int = 2,
    bound: str | int = "dct2",
    extrapolate: int = 1,
) -> tuple[Array, Array]:
    """From `ginp`, the gradient of `pull`'s result, returns those of `inp` (in `out`) and of `grid` (in `gout`)."""
    sampling = Sampling(grid, spline, bound, extrapolate)
    channels = sampling.check_field("inp", inp)
    sampling.check("ginp", ginp, (*sampling.points, channels))
    out = _output(sampling, "out", out, inp.shape, added_to=True)
    gout = _output(sampling, "gout", gout, grid.shape)
    return _launch(kernels.pull_backward, sampling, out, gout, inp, ginp)


def push_backward(
    inp: Array,
    ginp: Array,
    grid: Array,
    *,
    out: Array = None,
    gout: Array = None,
    spline: int = 2,
    bound: str | int = "dct2",
    extrapolate: int = 1,
) -> tuple[Array, Array]:
    """From `ginp`, the gradient of `push`'s result, returns those of `inp` (in `out`) and of `grid` (in `gout`)."""
    sampling = Sampling(grid, spline, bound, extrapolate)
    channels = sampling.check_samples("inp", inp)
    sampling.check_field("ginp", ginp, channels)
    out = _output(sampling, "out", out, inp.shape)
    gout = _output(sampling, "gout", gout, grid.shape)
    return _launch(kernels.push_backward, sampling, out, gout, inp, ginp)


def count_backward(
    ginp: Array, grid: Array, *, gout: Array = None, spline: int = 2, bound: str | int = "dct2", extrapolate: int = 1
) -> Array:
    """From `ginp`, the gradient of `count`'s result, returns that of `grid` (in `gout`)."""
    sampling = Sampling(grid, spline, bound, extrapolate)
    sampling.check_field("ginp", ginp, channels=1)
    gout = _output(sampling, "gout", gout, grid.shape)
    return _launch(kernels.count_backward, sampling, gout, ginp)


def grad_backward(
    inp: Array,
    ginp: Array,
    grid: Array,
    *,
    abs: bool = False,
    out: Array = None,
    gout: Array = None,
    spline: int = 2,
    bound: str | int = "dct2",
    extrapolate: int = 1,
) -> tuple[Array, Array]:
    """From `ginp`, the gradient of `grad`'s result, returns those of `inp` (in `out`) and of `grid` (in `gout`)."""
    sampling = Sampling(grid, spline, bound, extrapolate, abs)
    channels = sampling.check_field("inp", inp)
    sampling.check("ginp", ginp, (*sampling.points, channels, sampling.dims))
    out = _output(sampling, "out", out, inp.shape, added_to=True)
    gout = _output(sampling, "gout", gout, grid.shape)
    return _launch(kernels.grad_backward, sampling, out, gout, inp, ginp)
