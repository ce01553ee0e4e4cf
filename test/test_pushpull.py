"""Push and pull against SciPy, `grid_sample`, their own adjoints and finite differences."""

import jax
import numpy as np
import pytest
import torch
from processes import python
from scipy.ndimage import map_coordinates

from fusemm import pushpull
from fusemm.backends.cute import compiler
from fusemm.runtime.targets import Target
from fusemm.tools.precompile import launches_of

FIELD, POINTS = (5, 4, 6), (3, 2, 2)
MODES = {"zero": "grid-constant", "replicate": "nearest", "dct1": "mirror", "dct2": "reflect", "dft": "grid-wrap"}
OPERATIONS = {
    "pull": lambda field, samples, grid, **options: pushpull.pull(field, grid, **options),
    "grad": lambda field, samples, grid, **options: pushpull.grad(field, grid, **options),
    "push": lambda field, samples, grid, **options: pushpull.push(samples, grid, field.shape[1:-1], **options),
    "count": lambda field, samples, grid, **options: pushpull.count(grid, field.shape[1:-1], **options),
}


def arrays(dims, where=None):
    """A field, samples and a grid that reaches outside the field, in a batch of two."""
    random = np.random.default_rng(dims)
    field, samples = (random.normal(size=(2, *shape[:dims], 2)) for shape in (FIELD, POINTS))
    made = field, samples, random.uniform(-3, 8, (2, *POINTS[:dims], dims))
    return [torch.tensor(x, device=where) for x in made] if where else made


@pytest.mark.parametrize(("dims", "spline"), [(1, 0), (1, 4), (1, 5), (2, 2), (3, 1), (3, 3)])
@pytest.mark.parametrize("bound", MODES)
def test_pull_matches_scipy(where, dims, spline, bound):
    (field, _, grid), tensors = arrays(dims), arrays(dims, where)
    found = pushpull.pull(tensors[0], tensors[2], spline=spline, bound=bound).cpu()
    for batch, channel in np.ndindex(2, 2):
        places = np.moveaxis(grid[batch], -1, 0)
        wanted = map_coordinates(field[batch, ..., channel], places, order=spline, mode=MODES[bound], prefilter=False)
        np.testing.assert_allclose(found[batch, ..., channel], wanted, atol=1e-12)


def volume(spread, dtype=torch.float64):
    """Enough points for whole bricks and for ragged ones. With a small spread their nodes fit in shared memory."""
    random = torch.Generator().manual_seed(0)
    identity = torch.stack(torch.meshgrid(*map(torch.arange, (6.0, 9.0, 70.0)), indexing="ij"), -1)
    grid = identity + spread * torch.randn(2, *identity.shape, generator=random, dtype=dtype)
    return torch.randn(2, 30, 31, 66, 2, generator=random, dtype=dtype), grid


@pytest.mark.gpu
@pytest.mark.parametrize("spread", [0.4, 50.0, np.inf])
@pytest.mark.parametrize(
    ("name", "bound", "dtype"),
    [("pull", "dct1", torch.float32), ("pull", "dft", torch.float64), ("grad", "zero", torch.float64)],
)
def test_bricks_of_points_agree_with_the_host(name, bound, dtype, spread):
    def results(where):
        given = [x.to(where).requires_grad_() for x in volume(spread, dtype)]
        found = getattr(pushpull, name)(*given, spline=3, bound=bound)
        return [x.cpu() for x in (found, *torch.autograd.grad(found, given, found.detach()))]

    for found, wanted in zip(results("cuda"), results("cpu"), strict=True):
        torch.testing.assert_close(found, wanted, rtol=0, atol=1e-4 * wanted.abs().max().item())


def test_bricks_compile_with_shared_memory(tmp_path):
    (launch,) = launches_of(lambda: pushpull.pull(*volume(0.4)), Target("sm_80", 2))
    compiler.build_object(launch, "sm_80", f"--keep-ptx --dump-dir {tmp_path}")
    assert "ld.shared.b64" in next(tmp_path.glob("*.ptx")).read_text().replace(".f64", ".b64")


def test_kernels_have_the_same_fingerprint_in_every_process():
    script = "from fusemm.pushpull.kernels import pull; print(pull._fingerprint)"
    assert python("-c", script) == python("-c", script)


@pytest.mark.parametrize(("bound", "padding"), [("zero", "zeros"), ("replicate", "border"), ("dct1", "reflection")])
def test_linear_pull_matches_grid_sample(where, bound, padding):
    field, _, grid = arrays(3, where)
    unit = (2 * grid / (grid.new_tensor(FIELD) - 1) - 1).flip(-1)
    wanted = torch.nn.functional.grid_sample(field.movedim(-1, 1), unit, padding_mode=padding, align_corners=True)
    torch.testing.assert_close(pushpull.pull(field, grid, spline=1, bound=bound), wanted.movedim(1, -1))


@pytest.mark.parametrize(("bound", "wanted"), [("dst1", [-1, 0, 1, 2, 0, -2]), ("dst2", [-2, -1, 1, 2, -2, -1])])
def test_sine_bounds_flip_the_sign(where, bound, wanted):
    field, grid = torch.tensor([[1.0], [2.0]], device=where), torch.arange(-2.0, 4, device=where)[:, None]
    assert pushpull.pull(field, grid, spline=0, bound=bound).flatten().tolist() == wanted


@pytest.mark.parametrize(("extrapolate", "kept"), [(1, [1, 1, 1]), (-1, [0, 1, 1]), (0, [0, 0, 1])])
def test_extrapolate_drops_points(where, extrapolate, kept):
    field, grid = torch.ones(3, 1, device=where), torch.tensor([[-0.6], [-0.5], [-0.04]], device=where)
    np.testing.assert_allclose(pushpull.pull(field, grid, extrapolate=extrapolate).cpu().flatten(), kept, rtol=1e-6)


@pytest.mark.parametrize("order", range(8))
def test_push_is_the_adjoint_of_pull(where, order):
    (field, samples, grid), options = arrays(2, where), {"spline": order, "bound": order}
    pulled, pushed = (OPERATIONS[name](field, samples, grid, **options) for name in ("pull", "push"))
    torch.testing.assert_close((pulled * samples).sum(), (pushed * field).sum())
    counted = pushpull.count(grid, FIELD[:2], **options)
    torch.testing.assert_close(counted, pushpull.push(torch.ones_like(samples[..., :1]), grid, FIELD[:2], **options))


@pytest.mark.parametrize(("dims", "spline", "bound"), [(1, 7, "dst1"), (2, 1, "zero"), (2, 3, "dst2"), (3, 2, "dct2")])
@pytest.mark.parametrize("name", OPERATIONS)
def test_gradients_match_finite_differences(where, name, dims, spline, bound):
    def function(*tensors):
        return OPERATIONS[name](*tensors, spline=spline, bound=bound)

    tensors = [x.requires_grad_() for x in arrays(dims, where)]
    assert torch.autograd.gradcheck(function, tensors, fast_mode=True, nondet_tol=1e-12)


@pytest.mark.parametrize("name", OPERATIONS)
def test_jax_gradients_match_torch(where, name):
    def loss(*given):
        return (OPERATIONS[name](*given) ** 2).sum()

    tensors = [x.float().requires_grad_() for x in arrays(2, "cpu")]
    wanted = torch.autograd.grad(loss(*tensors), tensors, materialize_grads=True)
    given = jax.device_put([x.detach().numpy() for x in tensors], jax.devices(where)[0])
    for found, expected in zip(jax.jit(jax.grad(loss, (0, 1, 2)))(*given), wanted, strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-4)


def test_a_given_field_is_added_to_and_given_samples_are_overwritten(where):
    field, samples, grid = arrays(2, where)
    added = pushpull.push(samples, grid, FIELD[:2], out=field.clone())
    torch.testing.assert_close(added, field + pushpull.push(samples, grid, FIELD[:2]))
    assert pushpull.pull(field, grid, out=samples) is samples
    torch.testing.assert_close(samples, pushpull.pull(field, grid))


@pytest.mark.parametrize("bound", range(8))
def test_wild_coordinates_stay_in_bounds(where, bound):
    grid = torch.tensor([np.nan, np.inf, -np.inf, 3e38, -(2.0**31), 2.0**31, 1e9], device=where)[:, None]
    guarded = torch.zeros(25, 1, device=where)
    pushpull.count(grid, (5,), out=guarded[10:15], bound=bound)
    assert not guarded[:10].any() and not guarded[15:].any()
    guarded[:10] = guarded[15:] = np.nan
    assert pushpull.pull(guarded[10:15], grid, bound=bound).isfinite().all()


@pytest.mark.parametrize(("name", "value"), [("spline", 8), ("bound", "far"), ("extrapolate", 2), ("out", np.ones(3))])
def test_bad_input_is_named(name, value):
    field, _, grid = arrays(2)
    with pytest.raises(ValueError, match=name):
        pushpull.pull(field, grid, **{name: value})


@pytest.mark.parametrize(("name", "dims"), [("pull", 3), ("grad", 2), ("push", 1), ("count", 2)])
@pytest.mark.parametrize(("arch", "dtype"), [("sm_80", torch.float64), ("sm_90a", torch.float32)])
def test_kernels_compile(name, dims, arch, dtype):
    tensors = [x.to(dtype).requires_grad_() for x in arrays(dims, "cpu")]
    launches = launches_of(lambda: OPERATIONS[name](*tensors, spline=1).sum().backward(), Target(arch, 2))
    assert [compiler.build_object(launch, arch)[:4] for launch in launches] == [b"\x7fELF"] * 2
