"""The layers written plainly, once for torch and JAX, and seeded inputs for them. Nothing here uses the package."""

import math

import numpy as np
from cases import RAGGED, Maker
from oracle import BF16, F32

GATES = {"swiglu": "silu", "geglu": "gelu", "geglu_tanh": "gelu_tanh", "reglu": "relu", "gpt_oss": "silu"}
INTEGERS = ("group_ends", "expert_ids")


def activate(xp, z, activation, gate_layout):
    if activation is None:
        return z
    name, limit, alpha, offset = activation if isinstance(activation, tuple) else (activation, math.inf, 1.0, 0.0)
    limit, alpha, offset = (7.0, 1.702, 1.0) if activation == "gpt_oss" else (limit, alpha, offset)
    gate, up = z, None
    if name in GATES:
        run = {"halves": z.shape[-1] // 2, "pairs": 1, "blocks32": 32}[gate_layout]
        runs = z.reshape(len(z), z.shape[-1] // (2 * run), 2, run)
        gate, up = (runs[:, :, side].reshape(len(z), z.shape[-1] // 2) for side in (0, 1))
    g = xp.where(gate <= limit, gate, limit)
    f = {
        "relu": lambda: xp.where(g > 0, g, 0),
        "srelu": lambda: xp.where(g > 0, g * g, 0),
        "silu": lambda: g * (0.5 + 0.5 * xp.tanh(0.5 * alpha * g)),
        "gelu": lambda: 0.5 * g * (1 + xp.erf(g / 2**0.5)),
        "gelu_tanh": lambda: 0.5 * g * (1 + xp.tanh((2 / math.pi) ** 0.5 * (g + 0.044715 * g**3))),
    }[GATES.get(name, name)]()
    return f if up is None else f * (xp.where(abs(up) <= limit, up, limit * xp.sign(xp.round(up))) + offset)


def _each_group(xp, function, x, group_ends):
    """`function(rows, pick)`, where `pick` takes the rows' expert out of a weight or bias."""
    if group_ends is None:
        return function(x.reshape(-1, x.shape[-1]), lambda w: w).reshape(*x.shape[:-1], -1)
    ends = [0, *np.asarray(group_ends).tolist()]
    pieces = [function(x[ends[e] : ends[e + 1]], lambda w, e=e: w[e]) for e in range(len(ends) - 1)]
    return xp.concatenate([*pieces, 0 * function(x[ends[-1] :], lambda w: w[0])])


def _project(x, w, bias, pick, transposed):
    return x @ (pick(w) if transposed else pick(w).T) + (0 if bias is None else pick(bias))


def linear(xp, x, w, bias=None, activation=None, gate_layout="halves", group_ends=None, transposed=False):
    def function(rows, pick):
        return activate(xp, _project(rows, w, bias, pick, transposed), activation, gate_layout)

    return _each_group(xp, function, x, group_ends)


def mlp(
    xp,
    x,
    w_up,
    w_down,
    bias_up=None,
    bias_down=None,
    activation="swiglu",
    gate_layout="halves",
    group_ends=None,
    transposed=False,
):
    def function(rows, pick):
        hidden = activate(xp, _project(rows, w_up, bias_up, pick, transposed), activation, gate_layout)
        return _project(hidden, w_down, bias_down, pick, transposed)

    return _each_group(xp, function, x, group_ends)


def moe(xp, x, w_up, w_down, expert_ids, expert_weights, bias_up=None, bias_down=None, **options):
    y = 0
    for e in range(len(w_up)):
        share = (expert_weights * (expert_ids == e)).sum(-1)[..., None]
        biases = [None if bias is None else bias[e] for bias in (bias_up, bias_down)]
        y = y + share * mlp(xp, x, w_up[e], w_down[e], *biases, **options)
    return y


def inputs(
    layer,
    dtype=BF16,
    tokens=(361,),
    hidden=136,
    inner=192,
    sizes=None,
    experts=5,
    top_k=3,
    bias=False,
    column_major=False,
    seed=0,
    **options,
):
    """Arrays by name, and the other keyword arguments."""
    make, activation = Maker(seed), options.get("activation", None if layer == "linear" else "swiglu")
    width = inner * (2 if (activation[0] if isinstance(activation, tuple) else activation) in GATES else 1)
    stack = (experts,) if layer == "moe" else () if sizes is None else (len(sizes),)

    def weight(rows, depth):
        shape = (*stack, depth, rows) if options.get("transposed") else (*stack, rows, depth)
        w = make.normal(shape, dtype, depth**-0.5)
        return np.ascontiguousarray(w.swapaxes(-1, -2)).swapaxes(-1, -2) if column_major else w

    arrays = {"x": make.normal((*tokens, hidden) if sizes is None else (sum(sizes) + 7, hidden), dtype)}
    if layer == "linear":
        arrays |= {"w": weight(width, hidden)} | ({"bias": make.normal((*stack, width), dtype)} if bias else {})
    else:
        arrays |= {"w_up": weight(width, hidden), "w_down": weight(hidden, inner)}
        if bias:
            arrays |= {"bias_up": make.normal((*stack, width), dtype), "bias_down": make.normal((*stack, hidden), F32)}
    if sizes is not None:
        arrays["group_ends"] = np.cumsum(sizes, dtype=np.int32)
    if layer == "moe":
        ids = make.rng.integers(-1, experts + 1, (*tokens, top_k))
        arrays["expert_ids"] = np.where(ids == 1, 0, ids).astype(
            np.int32 if bias else np.int64
        )  # Expert 1 stays empty.
        arrays["expert_weights"] = make.normal((*tokens, top_k), dtype if bias else F32)
    return arrays, options


CASES = {
    "linear": ("linear", dict(tokens=(3, 50))),
    "linear-bias-odd": ("linear", dict(bias=True, hidden=37, inner=51, activation="gelu")),
    "linear-grouped": ("linear", dict(sizes=RAGGED, bias=True, transposed=True)),
    "linear-grouped-pairs": ("linear", dict(sizes=RAGGED, activation="reglu", gate_layout="pairs", inner=100)),
    "linear-float32": ("linear", dict(sizes=RAGGED, dtype=F32, activation="silu")),
    "mlp": ("mlp", {}),
    "mlp-decode": ("mlp", dict(tokens=(5,), dtype=np.dtype("float16"))),
    "mlp-blocks32": ("mlp", dict(gate_layout="blocks32", activation="geglu_tanh", bias=True, column_major=True)),
    "mlp-grouped-odd": ("mlp", dict(sizes=RAGGED, inner=45, hidden=30, activation="geglu", transposed=True)),
    "mlp-relu": ("mlp", dict(activation="relu")),
    "mlp-gelu_tanh": ("mlp", dict(activation="gelu_tanh")),
    "moe": ("moe", dict(tokens=(2, 150))),
    "moe-decode": ("moe", dict(tokens=(3,), experts=40, top_k=9, dtype=np.dtype("float16"))),
    "moe-gpt_oss": ("moe", dict(activation="gpt_oss", gate_layout="pairs", transposed=True, bias=True)),
    "moe-clamped": ("moe", dict(activation=("swiglu", 1.5, 1.25, 0.5), dtype=F32, column_major=True, inner=72)),
    "moe-wide": ("moe", dict(tokens=(90,), hidden=64, inner=2048)),
    "moe-srelu-odd": ("moe", dict(activation="srelu", hidden=50, inner=21, top_k=1)),
}


def assert_close(name, got, expected, tolerance):
    """By relative Frobenius error, for each expert of a stack. What should be zero must be exactly so."""
    got, expected = (np.asarray(x).astype(np.float64) for x in (got, expected))
    assert got.shape == expected.shape, f"{name}: shape {got.shape}, not {expected.shape}"
    for index, (a, b) in enumerate(zip(got, expected, strict=True) if got.ndim == 3 else [(got, expected)]):
        error, size = np.linalg.norm(a - b), np.linalg.norm(b)
        assert error <= tolerance * size, f"{name}[{index}]: error {error} against a norm of {size}"
        assert abs(a - b).max(initial=0) <= 12 * tolerance * abs(b).max(initial=0), (
            f"{name}[{index}]: an element is off"
        )
