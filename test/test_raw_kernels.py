"""`fusemm.kernel`. Without a GPU, the `host` twins stand in for the kernels, and the kernels are compiled."""

import re

import jax
import numpy as np
import pytest
import torch
from cutlass import Float32, cute

import fusemm
from fusemm.backends.cute import compiler
from fusemm.runtime.targets import Target
from fusemm.tools.precompile import launches_of


def square_on_host(y, x, scale):
    y[...] = scale * x * x


def square_backward_on_host(grad_x, grad_y, x, scale):
    grad_x[...] = 2 * scale * x * grad_y


@fusemm.kernel(outputs=["y"], host=square_on_host)
@cute.jit
def square(at, y: cute.Tensor, x: cute.Tensor, scale: Float32):
    if x[at] != 0:
        y[at] = scale * x[at] * x[at]


def square_backward(at, grad_x, grad_y, x, scale):
    grad_x[at] = 2 * scale * x[at] * grad_y[at]


square.backward(square_backward, host=square_backward_on_host)


@cute.kernel
def users_entry_point(y: cute.Tensor, x: cute.Tensor, scale: Float32):
    column = cute.arch.block_idx()[0] * cute.arch.block_dim()[0] + cute.arch.thread_idx()[0]
    if column < x.shape[1]:
        for row in range(x.shape[0]):
            y[row, column] = scale * x[row, column] * x[row, column]


raw_square = fusemm.kernel(users_entry_point, outputs=["y"], host=square_on_host)
X = np.arange(37 * 11, dtype=np.float32).reshape(37, 11)


@pytest.mark.parametrize(("kernel", "threads"), [(square, X.shape), (raw_square, 11)], ids=["wrapped", "raw"])
def test_kernels_run_from_every_library(lib, kernel, threads):
    found = kernel(lib.array(0 * X), lib.array(X), 0.5, thread_count=threads)
    np.testing.assert_array_equal(found.tolist(), X * X / 2)


def test_both_frameworks_use_the_attached_backward(where):
    x = torch.tensor(X, device=where, requires_grad=True)
    square(torch.zeros_like(x), x, 1.5, thread_count=X.shape).sum().backward()
    np.testing.assert_array_equal(x.grad.cpu(), 3 * X)
    gradient = jax.jit(jax.grad(lambda x: square(jax.numpy.zeros_like(x), x, 1.5, thread_count=X.shape).sum()))
    np.testing.assert_array_equal(gradient(jax.device_put(X, jax.devices(where)[0])), 3 * X)


@pytest.mark.parametrize(
    ("kernel", "threads", "entry"), [(square, X.shape, "fusemm_threads"), (raw_square, 11, "users_entry_point")]
)
def test_only_a_plain_function_gets_a_wrapper(kernel, threads, entry, tmp_path):
    (launch,) = launches_of(lambda: kernel(0 * X, X, 0.5, thread_count=threads), Target("sm_90a", 132))
    compiler.build_object(launch, "sm_90a", f"--keep-ptx --dump-dir {tmp_path}")
    (ptx,) = tmp_path.glob("*.ptx")
    (defined,) = re.findall(r"\.(?:entry|func) (\S+)", ptx.read_text())
    assert entry in defined


@pytest.mark.parametrize(
    ("name", "value"),
    [("group_size", (64, 64)), ("group_size", 8), ("thread_count", (1,) * 4), ("x", 1.0), ("scale", X), ("extra", 1)],
)
def test_bad_input_is_named(name, value):
    arguments = {"y": 0 * X, "x": X, "scale": 1.0, "thread_count": X.shape} | {name: value}
    with pytest.raises((TypeError, ValueError), match=name):
        square(**arguments)
    assert not arguments["y"].any()


def test_a_host_array_needs_a_host_function():
    with pytest.raises(ValueError, match="y is a host array"):
        fusemm.kernel(users_entry_point, outputs=["y"])(0 * X, X, 1.0, thread_count=11)


def test_forward_and_backward_are_of_one_kind():
    with pytest.raises(TypeError, match=r"backward must be a @cute\.kernel entry point"):
        raw_square.backward(square_backward)


def test_stacked_decorators_compile():
    @fusemm.kernel(outputs=["y"], host=square_on_host)
    @cute.kernel
    def first(y: cute.Tensor, x: cute.Tensor, scale: Float32):
        if cute.arch.thread_idx()[0] == 0:
            y[0, 0] = scale * x[0, 0]

    (launch,) = launches_of(lambda: first(0 * X, X, 0.5, thread_count=1), Target("sm_90a", 132))
    assert compiler.build_object(launch, "sm_90a").startswith(b"\x7fELF")
