"""Each operator and function of a formula means what it does in NumPy, or raises an error that names it."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from oracle import BF16
from scipy.special import erfc, expit

import fusemm
from fusemm import formula as f
from fusemm.backends.cute import compiler
from fusemm.formula.values import block_max, swap
from fusemm.runtime.targets import Target
from fusemm.tools.precompile import launches_of

SPECIAL = np.float32([np.nan, -np.inf, -3, -1, -0.41, -1e-6, -0.0, 0.0, 1e-20, 1e-3, 0.39, 0.5, 1, 2, 20, np.inf])
X, Y = (np.ascontiguousarray(grid) for grid in np.meshgrid(SPECIAL, SPECIAL))
ONES = np.ones((16, 16), BF16)
NUMPY = SimpleNamespace(where=np.where, clamp=np.clip, maximum=np.maximum, minimum=np.minimum, tanh=np.tanh)

# Each runs on NumPy arrays with `m = NUMPY`, and on a formula's values with `m = fusemm.formula`.
EXPRESSIONS = {
    "equal": lambda m, x, y: m.where(x == y, 5, x),
    "not_equal": lambda m, x, y: x != y,
    "logic": lambda m, x, y: ((x > 0) | ~(y <= 1)) ^ (True & (x < y)),
    "truths_as_numbers": lambda m, x, y: (x > 0) * y + (y >= 1) - 2 * (x == 1),
    "sum_of_truths": lambda m, x, y: ((x > 0) + (y > 0)) * 3 + sum([x > 0, y > 0]) + ((x > 0) * 1 + (y > 0) * 1),
    "choice_of_truths": lambda m, x, y: ~m.where(x > y, x > 0, y > 0) + m.minimum(x > 1, y > 1),
    "number_as_condition": lambda m, x, y: m.where(x, y, m.where(False, 1.0, 7.0)),
    "powers": lambda m, x, y: m.where(y > 0, x**3, m.where(y < 0, x**-1, x**0)),
    "power_of_a_constant": lambda m, x, y: 2**x,
    "plus_zero": lambda m, x, y: +x + 0,
    "both_zeros": lambda m, x, y: m.where(x > 0, 0.0, -0.0),
    "crossed_bounds": lambda m, x, y: m.clamp(x + 2, y + 2, 2.5) + m.clamp(x, None, 1),
    "tanh": lambda m, x, y: m.tanh(x),
    "numpy_scalars": lambda m, x, y: (np.float32(2) * x - np.int8(1)) * (np.float32(0.5) < y),
    "numpy_functions": lambda m, x, y: np.where(np.isnan(x), np.exp(y), np.clip(np.square(x), 0.25, 3)),
    "constant": lambda m, x, y: 1.5,
}


@fusemm.epilogue
def every_expression(acc, x: f.Tile, y: f.Tile):
    return {name: expression(f, x, y) for name, expression in EXPRESSIONS.items()} | {"product": acc}


def as_numpy(result):
    return np.array(result.tolist(), np.float32)


def run(formula, x, **options):
    """The formula of `x`, which is the product of an identity and a weight."""
    a, b = np.eye(len(x), dtype=BF16), np.ascontiguousarray(x.T).astype(BF16)
    return fusemm.epilogue(formula, **options)(a, b, out_dtype="float32")["d"]


def test_expressions_match_numpy(where):
    a, x, y = (torch.tensor(np.float32(array), device=where) for array in (ONES, X, Y))
    results = every_expression(a.bfloat16(), a.bfloat16(), x=x, y=y, out_dtype="float32")
    for name, expression in EXPRESSIONS.items():
        with np.errstate(all="ignore"):
            wanted = np.broadcast_to(np.float32(expression(NUMPY, X, Y)), X.shape)
        found = as_numpy(results[name])
        np.testing.assert_allclose(found, wanted, rtol=5e-6, equal_nan=True, err_msg=name)
        np.testing.assert_array_equal(np.signbit(found[wanted == 0]), np.signbit(wanted[wanted == 0]), err_msg=name)


def test_expressions_compile_for_a_gpu():
    @fusemm.epilogue
    def total(acc, y: f.RowVector):
        by_block = f.where(block_max(acc == y, 1, 16) > 0, acc, y)
        return sum(expression(f, y, y + 1) for expression in EXPRESSIONS.values()) + by_block

    (launch,) = launches_of(lambda: total(ONES, ONES, y=SPECIAL), Target("sm_90a", 132))
    assert compiler.build_object(launch, "sm_90a").startswith(b"\x7fELF")


ACTIVATIONS = {
    f.relu: lambda x: np.maximum(x, 0),
    f.squared_relu: lambda x: np.maximum(x, 0) ** 2,
    f.silu: lambda x: x * expit(x),
    f.gelu: lambda x: x * erfc(-x / math.sqrt(2)) / 2,
    f.gelu_tanh: lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
}
RAMP = (np.arange(8 * 40).reshape(8, 40) % 61 - 30.5) / 8


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=lambda activation: activation.__name__)
def test_an_activation_is_a_value_that_also_has_a_slope(activation):
    def unpacked(z):
        value, slope = activation(z)
        return value + slope

    plain = ACTIVATIONS[activation]
    slope = (plain(RAMP + 1e-6) - plain(RAMP - 1e-6)) / 2e-6
    for formula, wanted in (
        (lambda z: activation(z), plain(RAMP)),
        (lambda z: 2 * activation(z) + activation(z) * z, plain(RAMP) * (2 + RAMP)),
        (lambda z: activation(activation(z)), plain(plain(RAMP))),
        (lambda z: activation(z).value - activation(z)[1], plain(RAMP) - slope),
        (lambda z: activation(z).slope, slope),
        (unpacked, plain(RAMP) + slope),
    ):
        np.testing.assert_allclose(run(formula, RAMP), wanted, rtol=1e-5, atol=1e-5)


def test_comparisons_and_constants_can_be_reduced():
    np.testing.assert_array_equal(run(lambda z: f.row_sum(z > 0), RAMP), (RAMP > 0).sum(1))
    np.testing.assert_array_equal(run(lambda z: f.column_sum(2), RAMP), np.full((1, 40), 16))


@pytest.mark.parametrize("dtype", ["float16", np.float16, torch.float16, np.dtype("half")], ids=str)
def test_round_to_takes_any_spelling(dtype):
    wanted = np.float16(np.float32(RAMP) / 3)
    np.testing.assert_array_equal(run(lambda z: f.round_to(z / 3, dtype), RAMP), wanted)


def test_neighbours_past_the_edge_do_not_count():
    wanted = np.stack([RAMP[:, start : start + 16].max(1) for start in (0, 16, 32)], 1).repeat(16, 1)[:, :40]
    np.testing.assert_array_equal(run(lambda z: block_max(z - 9, -1, 16), RAMP), wanted - 9)
    np.testing.assert_array_equal(run(lambda z: block_max(z - 9, 0, 32), RAMP), np.tile(RAMP.max(0) - 9, (8, 1)))
    np.testing.assert_array_equal(run(lambda z: swap(z + 1, 0, 8), RAMP), np.zeros_like(RAMP))


REFUSED = {
    "%": lambda z: z % 2,
    "//": lambda z: 2 // z,
    r"\*\*.*whole": lambda z: z**0.5,
    r"\*\*.*base": lambda z: z**z,
    "&": lambda z: z & (z > 0),
    r"\|": lambda z: z > 0 | z,
    "~": lambda z: ~z,
    "subtracted": lambda z: (z > 0) - (z < 0),
    "negative": lambda z: -(z > 0),
    r"max\(\)": lambda z: max(z, 0),
    r"min\(\)": lambda z: min(f.silu(z), 1),
    r"sum\(\)": lambda z: sum(z),
    "a < x < b": lambda z: 0 < z < 1,
    "math": lambda z: math.exp(z),
    "round": lambda z: round(z),
    "indexed": lambda z: f.silu(z)[:, :4],
    r"numpy\.sqrt": lambda z: np.sqrt(z),
    r"numpy\.sum": lambda z: np.sum(z),
    r"numpy\.add\.reduce": lambda z: np.add.reduce(z),
    "keywords; got dtype": lambda z: np.exp(z, dtype="float16"),
    "ndarray": lambda z: np.arange(40) * z,
    "complex": lambda z: z * 1j,
    "Reduction": lambda z: z / f.row_sum(z),
    "reduction": lambda z: f.where(f.amax(z) == 0, 0, z),
    "result d": lambda z: [z, z],
    "named like": lambda z: {"a_tensor": z},
    "round_to": lambda z: f.round_to(z, "int8"),
    "block_max's size": lambda z: block_max(z, 1, 128),
    "block_max's axis": lambda z: block_max(z, 2, 16),
    "swap's distance": lambda z: swap(z, 1, 16),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_a_formula_cannot_do_is_named(cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        run(REFUSED[cause], RAMP)


@pytest.mark.parametrize("formula", [lambda acc: (acc + acc)[0], lambda acc: 2 * acc, lambda acc: acc == 0, f.relu])
def test_a_pair_is_no_value(formula):
    with pytest.raises(TypeError, match="pair"):
        run(formula, RAMP, gated=True)
