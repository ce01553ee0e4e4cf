"""What each fusion must return, in float64, from its documented formula. It imports nothing from the package.

Arguments are NumPy arrays in cuDNN frontend's layouts, with FP4 unpacked and pointer arrays as lists of their targets.
Each expectation is an interval: a stored element must be the rounding of some number within float32's error of the
exact one. That compares codes and scales as bytes, and allows only ties at a rounding boundary.
"""

from dataclasses import dataclass

import ml_dtypes
import numpy as np

BF16, F16, F32 = map(np.dtype, (ml_dtypes.bfloat16, np.float16, np.float32))
E4M3, E5M2 = map(np.dtype, (ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2))
E8M0, FP4 = map(np.dtype, (ml_dtypes.float8_e8m0fnu, ml_dtypes.float4_e2m1fn))
E5M3 = "e5m3"
FP8 = (E4M3, E5M2)
TARGET = {E4M3: 448, E5M2: 128, FP4: 6}
E5M3_VALUES = np.array(
    [(code % 8 / 8 + (code > 7)) * 2.0 ** (max(code // 8, 1) - 15) for code in range(255)] + [np.nan]
)
SYLVESTER = np.array([[(-1.0) ** (r & t).bit_count() for t in range(16)] for r in range(16)])
FLOAT32_ERROR = 1e-5


def f64(x, kind=None):
    return E5M3_VALUES[x.view(np.uint8)] if kind is E5M3 else np.asarray(x).astype(np.float64)


def rounded(x, dtype):
    if dtype is E5M3:
        return E5M3_VALUES[np.abs(x[..., None] - E5M3_VALUES[:255]).argmin(-1)]
    if dtype == E8M0:
        return 2.0 ** np.clip(np.ceil(np.log2(np.maximum(x, 2.0**-127))), -127, 127)
    if dtype in TARGET:
        x = np.clip(x, -float(ml_dtypes.finfo(dtype).max), float(ml_dtypes.finfo(dtype).max))
    return f64(x.astype(dtype))


def in_fp8(x):
    """As `precision="fp8"` rounds an operand: to E4M3, under the least power of two that brings each row within 448."""
    scales = 2.0 ** np.ceil(np.log2(np.maximum(np.abs(x).max(1, keepdims=True) / 448, 2.0**-126)))
    return rounded(x / scales, E4M3) * scales


def sigmoid(x):
    return 0.5 + 0.5 * np.tanh(0.5 * x)


def atom_offset(row, block):
    return 16 * (row % 32) + 4 * (row // 32 % 4) + block % 4


def from_atoms(view, rows, blocks):
    """(rows, blocks, batch) out of the six-axis atom view."""
    r, b = np.arange(rows)[:, None], np.arange(blocks)
    return view[r % 32, r // 32 % 4, r // 128, b % 4, b // 4]


def from_group_atoms(flat, columns, spans, size):
    """(token blocks, columns) out of one buffer of atoms per group."""
    j, padded, pieces = np.arange(columns), -(-columns // 128) * 128, []
    for start, end in spans:
        b, atoms = np.arange(-(-(end - start) // size))[:, None], -(-(end - start) // (4 * size))
        pieces.append(flat[start // size * padded + 512 * (j // 128 * atoms + b // 4) + atom_offset(j, b)])
    return np.concatenate(pieces)


@dataclass
class Near:
    """An exact value, and how far float32 arithmetic may stray from it."""

    value: np.ndarray
    error: np.ndarray

    @classmethod
    def of(cls, value, relative=None):
        finite = np.abs(value[np.isfinite(value)])
        return cls(value, np.full(value.shape, (relative or FLOAT32_ERROR) * finite.max(initial=0)))

    def rounded(self, dtype):
        low, high = rounded(self.value - self.error, dtype), rounded(self.value + self.error, dtype)
        return Near((low + high) / 2, (high - low) / 2)

    def linear(self, function, bound):
        """`bound` is `function` with every coefficient made positive."""
        return Near(function(self.value), bound(self.error + 3e-7 * np.abs(self.value)))

    def check(self, name, got, dtype):
        assert got.dtype == dtype, f"{name}: dtype {got.dtype}, not {dtype}"
        assert got.shape == self.value.shape, f"{name}: shape {got.shape}, not {self.value.shape}"
        within(name, f64(got), rounded(self.value - self.error, dtype), rounded(self.value + self.error, dtype))


def within(name, got, low, high):
    wrong = ~((low <= got) & (got <= high))
    if wrong.any():
        at = tuple(map(int, np.argwhere(wrong)[0]))
        raise AssertionError(
            f"{name}: {wrong.sum()} of {wrong.size} wrong; at {at}, {got[at]} is not in [{low[at]}, {high[at]}]"
        )


def check_blocks(name, y, codes, scales, axis, size, dtype, scale_dtype, norm):
    """`scales` are decoded, with one entry per block along `axis`."""
    assert codes.dtype == dtype and codes.shape == y.value.shape, f"{name}: {codes.dtype} {codes.shape}"
    starts = np.arange(0, y.value.shape[axis], size)
    peaks = [np.maximum.reduceat(np.maximum(np.abs(y.value) + s * y.error, 0), starts, axis) for s in (-1, 1)]
    factor = norm / TARGET.get(dtype, 1)
    low, high = (rounded(peak * factor * (1 + s * 3e-7), scale_dtype) for peak, s in zip(peaks, (-1, 1), strict=True))
    within(f"scales of {name}", scales, low, high)
    with np.errstate(divide="ignore"):
        multiplier = np.minimum(norm / scales, 3.4e38).repeat(size, axis).take(range(y.value.shape[axis]), axis)
    with np.errstate(over="ignore"):
        Near(y.value * multiplier, (y.error + 3e-7 * np.abs(y.value)) * multiplier).check(name, codes, dtype)


class Check:
    """Compares one call's results with their expectations, and sees that none is left out."""

    def __init__(self, arguments, results):
        self.arguments, self.results, self.checked = arguments, results, set()
        self.spans, self.rows = None, slice(None)
        offsets = self.get("padded_offsets", self.get("offsets_tensor"))
        if offsets is not None:
            ends = [len(self["a_tensor"])] if self.get("use_single_group_runtime_offsets") else offsets.tolist()
            self.spans, self.rows = list(zip([0, *ends], ends, strict=False)), slice(ends[-1])
        self.size = self.get("sf_vec_size", 16)
        self.scale_kind = E5M3 if self.get("sf_fp8_dtype_override") else getattr(self.get("sfa_tensor"), "dtype", None)

    def __getitem__(self, name):
        return self.arguments[name]

    def get(self, name, default=None):
        return default if self.arguments.get(name) is None else self.arguments[name]

    def take(self, key):
        self.checked.add(key)
        assert self.results[key] is not None, f"{key} is None"
        return self.results[key]

    def finish(self, keys):
        assert list(self.results) == keys.split()
        for key in set(self.results) - self.checked:
            assert self.results[key] is None, f"{key} should be None"

    def operand(self, values, scales):
        if scales is None:
            return f64(values)
        rows, depth, _ = values.shape
        by_block = scales[..., None] if scales.ndim == 2 else from_atoms(scales, rows, -(-depth // self.size))
        exact = f64(values) * f64(by_block, self.scale_kind).repeat(self.size, 1)[:, :depth]
        return in_fp8(exact) if self.get("precision") else exact

    def product(self):
        a, b, sfb = self.operand(self["a_tensor"], self.get("sfa_tensor")), self.get("b_tensor"), self.get("sfb_tensor")
        if b is None:
            b = np.stack([w.T if self.get("b_major") == "n" else w for w in self["b_ptrs"]], -1)
            sfb = self.get("sfb_ptrs") and np.concatenate(self["sfb_ptrs"], -1)
        b = self.operand(b, sfb)
        if self.spans is None:
            return np.stack([a[:, :, i] @ b[:, :, i].T for i in range(a.shape[2])], -1)
        return np.concatenate([a[start:end, :, 0] @ b[:, :, e].T for e, (start, end) in enumerate(self.spans)])[
            ..., None
        ]

    def per_expert(self, name, default=None):
        """(..., L) spread over the live rows, as (rows, ..., 1)."""
        if self.get(name) is None:
            return default
        experts = np.concatenate([np.full(end - start, e) for e, (start, end) in enumerate(self.spans)])
        return np.atleast_2d(f64(self[name]))[:, experts].T[..., None]

    def per_row(self, name):
        if self.get(name) is None:
            return 1.0
        return f64(self[name][:, None, None] if self[name].ndim == 1 else self[name])[self.rows]

    def tile(self, key, y, dtype):
        (y if isinstance(y, Near) else Near.of(y)).check(key, self.take(key)[self.rows], np.dtype(dtype))

    def unwritten(self, key):
        self.take(key)

    def quantized(self, key, scales_key, y, dtype, axis, norm, kind=None, size=None):
        y, kind, size = y if isinstance(y, Near) else Near.of(y), kind or self.scale_kind, size or self.size
        (rows, width, _), view = y.value.shape, self.take(scales_key)
        padded = -(-width // (4 * size if axis else 128)) * (4 * size if axis else 128)
        if axis == 1:
            stored = from_atoms(view, rows, padded // size)
        elif self.get("discrete_col_sfd"):
            stored = from_group_atoms(view.transpose(5, 2, 4, 0, 1, 3).ravel(), padded, self.spans, size)[..., None]
        else:
            stored = from_atoms(view, padded, -(-rows // size)).transpose(1, 0, 2)
        used = -(-width // size) if axis else width
        assert not stored[:, used:].view(np.uint8).any(), f"{scales_key}: unused slots must be zero"
        check_blocks(
            key, y, self.take(key)[self.rows], f64(stored[:, :used], kind), axis, size, np.dtype(dtype), kind, norm
        )

    def both_ways(self, key, y, dtype, mx):
        if not mx:
            return self.tile(key, y, dtype)
        self.quantized(key, "sfd_row_tensor", y, dtype, 1, self["norm_const_tensor"].item())
        if not self.get("generate_d_col", True):
            return None
        return self.quantized("d_col_tensor", "sfd_col_tensor", y, dtype, 0, self["norm_const_tensor"].item())

    def amax(self, key, sides, shape, start=-np.inf):
        sides, spans = [y if isinstance(y, Near) else Near.of(y) for y in sides], self.spans or [(0, None)]
        low, high = (
            np.array([[(np.abs(y.value) + s * y.error)[a:b].max(initial=-np.inf) for y in sides] for a, b in spans])
            for s in (-1, 1)
        )
        got = self.take(key)
        assert got.dtype == F32 and got.shape == shape, f"{key}: {got.dtype} {got.shape}"
        within(key, got.reshape(low.shape), np.maximum(low, start), np.maximum(high, start))

    def dprob(self, terms, start, slack=0.0):
        total = np.zeros((len(self["a_tensor"]), 1, terms.shape[2])) + start
        total[self.rows] += terms.sum(1, keepdims=True)
        total = Near.of(total)
        total.error[self.rows] += np.broadcast_to(slack, terms.shape).sum(1, keepdims=True)
        total.check("dprob_tensor", self.take("dprob_tensor"), F32)


def sides_of(z, layout=None):
    if layout == "gate_then_up":
        return np.split(z, 2, 1)
    runs = z.reshape(len(z), z.shape[1] // 64, 2, 32, z.shape[2])
    return (runs[:, :, side].reshape(len(z), z.shape[1] // 2, z.shape[2]) for side in (0, 1))


def joined(first, second, layout=None):
    if layout == "gate_then_up":
        return np.concatenate([first, second], 1)
    rows, width, batch = first.shape
    return np.stack([x.reshape(rows, width // 32, 32, batch) for x in (first, second)], 2).reshape(
        rows, 2 * width, batch
    )


def gate_terms(c, name, g, u):
    """f, f', h and h'."""
    if name == "swiglu":
        s = sigmoid(g)
        return g * s, s * (1 + g * (1 - s)), u, 1.0
    if name == "situglu":
        b1, b2 = c.get("situ_beta1", 4.0), c.get("situ_beta2", 25.0)
        s, t, v = sigmoid(g), np.tanh(g / b1), np.tanh(u / b2)
        return b1 * t * s, (1 - t * t) * s + b1 * t * s * (1 - s), b2 * v, 1 - v * v
    a, low, high = c.get("geglu_alpha", 1.702), c.get("glu_clamp_min", -7.0), c.get("glu_clamp_max", 7.0)
    clamped = np.minimum(g, high)
    s = sigmoid(a * clamped)
    slope = s * (1 + a * clamped * (1 - s)) * (g <= high)
    return clamped * s, slope, np.clip(u, low, high) + c.get("linear_offset", 1.0), (low <= u) & (u <= high)


def rectified(c, z):
    """What a grouped srelu squares, and its slope above zero."""
    s = c.get("tanh_clamp_scale")
    if s is None:
        return np.maximum(z, 0), 1.0
    t = np.tanh(np.maximum(z, 0) / s)
    return s * t, 1 - t * t


def activation(c, name, z):
    if name == "srelu":
        return rectified(c, z)[0] ** 2
    f, _, h, _ = gate_terms(c, name, *sides_of(z, c.get("glu_layout")))
    return f * h


def gemm_amax(c):
    acc = c.product()
    c.tile("c_tensor", acc, c.get("c_dtype", F32))
    c.amax("amax_tensor", [acc], (1, 1, 1))
    c.finish("c_tensor amax_tensor")


def gemm_swiglu(c):
    z, dtype, inputs = c.get("alpha", 1.0) * c.product(), c.get("c_dtype", F16), c["a_tensor"].dtype
    # Tensor cores keep 10 bits of a float32 operand, and about 13 while they sum FP8 products.
    error = 3e-3 if inputs == F32 else 1e-3 if inputs in FP8 and c.get("sfa_tensor") is None else FLOAT32_ERROR
    up, gate = sides_of(z)
    f, _, h, _ = gate_terms(c, c.get("act_func", "swiglu"), gate, up)
    y = Near.of(f * h, error)
    c.tile("ab12_tensor", Near.of(z, error), c.get("ab12_dtype", F32))
    if dtype in FP8:
        c.quantized("c_tensor", "sfc_tensor", y, dtype, 1, c["norm_const_tensor"].item(), E8M0)
    else:
        c.tile("c_tensor", y, dtype)
    if inputs == FP4 and dtype == BF16:
        c.amax("amax_tensor", [y], (1, 1, 1))
    c.finish("ab12_tensor c_tensor sfc_tensor amax_tensor")


def _dense_d(c, y):
    dtype = c.get("d_dtype", BF16)
    if dtype in FP8:
        return c.quantized("d_tensor", "sfd_tensor", y, dtype, 1, c["norm_const_tensor"].item())
    c.tile("d_tensor", y, dtype)
    return c["a_tensor"].dtype == FP4 and c.amax("amax_tensor", [y], (1,))


def gemm_srelu(c):
    z = c.get("alpha", 1.0) * c.product()
    c.tile("c_tensor", z, c.get("c_dtype", BF16))
    _dense_d(c, np.maximum(z, 0) ** 2 * c.per_row("prob_tensor"))
    c.finish("c_tensor d_tensor amax_tensor sfd_tensor")


def gemm_dsrelu(c):
    r, incoming = np.maximum(c.get("alpha", 1.0) * c.product(), 0), f64(c["c_tensor"])
    _dense_d(c, 2 * r * incoming * c.per_row("prob_tensor"))
    c.dprob(r * r * incoming, 0)
    c.finish("d_tensor dprob_tensor amax_tensor sfd_tensor")


def gemm_proj_rope_mxfp8(c):
    x, w = f64(c["x"]), f64(c["w"] if c.get("w_out_in", True) else c["w"].T)
    if c.get("x_scale") is not None:
        scales = c["x_scale"], c["w_scale"] if c.get("w_out_in", True) else c["w_scale"].T
        x, w = (v * 2.0 ** (f64(s) - 127).repeat(32, 1) for v, s in zip((x, w), scales, strict=True))
    if c.get("precision"):
        x, w = in_fp8(x), in_fp8(w)
    cos, sin = f64(c["cos"])[:, None], f64(c["sin"])[:, None]

    def rotate(q, cos, sin, sign):
        even, odd = q[..., 128::2], q[..., 129::2]
        halves = even * cos[..., :32] + sign * odd * sin[..., :32], odd * cos[..., 32:] + even * sin[..., 32:]
        return np.concatenate([q[..., :128], *halves], -1)

    q = Near.of((x @ w.T).reshape(len(x), -1, 192)).rounded(BF16)
    y = q.linear(lambda v: rotate(v, cos, sin, -1), lambda v: rotate(v, abs(cos), abs(sin), 1))
    for way, axis in (("row", 2), ("col", 0)):
        scales = c.take(f"out_scales_{way}")
        assert scales.dtype == np.uint8
        check_blocks(way, y, c.take(f"out_fp8_{way}"), 2.0 ** (f64(scales) - 127), axis, 32, E4M3, E8M0, 1.0)
    c.finish("out_fp8_row out_scales_row out_fp8_col out_scales_col")


def _linear(c):
    product, prob = c.product() * c.per_expert("alpha_tensor") * c.per_row("row_scale_tensor"), c.per_row("prob_tensor")
    if c.get("bias_tensor") is None:
        return product, product * prob
    return (product + prob * c.per_expert("bias_tensor"),) * 2


def grouped_gemm(c):
    z, y = _linear(c)
    c.tile("d_tensor", y, c.get("d_dtype", BF16))
    if c.get("generate_c"):
        c.tile("c_tensor", z, c.get("c_dtype", BF16))
    c.finish("d_tensor c_tensor")


def _grouped_d(c, y, mx_always):
    dtype, inputs = np.dtype(c.get("d_dtype", BF16)), c["a_tensor"].dtype
    c.both_ways("d_tensor", y, dtype, inputs in FP8 and (mx_always or dtype in TARGET))
    if inputs in TARGET and (mx_always or dtype in TARGET):
        c.unwritten("d_col_tensor")
    if inputs in TARGET and dtype in (BF16, F16) and c.get("generate_amax", True):
        c.amax("amax_tensor", [y], (len(c.spans), 1))


def grouped_gemm_quant(c):
    _grouped_d(c, _linear(c)[1], mx_always=False)
    c.finish("d_tensor d_col_tensor amax_tensor sfd_row_tensor sfd_col_tensor")


def _pre_activation(c):
    z = c.product() * c.per_expert("alpha_tensor") + c.per_expert("bias_tensor", 0)
    if c.get("generate_c") or c["a_tensor"].dtype in TARGET:
        c.tile("c_tensor", z, c.get("c_dtype", BF16))
    return z


def grouped_gemm_glu(c, name=None):
    y = activation(c, name or c.get("act_func", "swiglu"), _pre_activation(c)) * c.per_row("prob_tensor")
    _grouped_d(c, y, mx_always=name is None)
    c.finish("c_tensor d_tensor d_col_tensor amax_tensor sfd_row_tensor sfd_col_tensor")


grouped_gemm_swiglu = discrete_grouped_gemm_swiglu = grouped_gemm_glu


def grouped_gemm_srelu(c):
    grouped_gemm_glu(c, "srelu")


def _transformed(x, axis, matrix=SYLVESTER):
    def apply(values, h):
        moved = np.moveaxis(values, axis, -1)
        return np.moveaxis((moved.reshape(-1, 16) @ h.T / 4).reshape(moved.shape), -1, axis)

    return x.linear(lambda v: apply(v, matrix), lambda v: apply(v, abs(matrix)))


def grouped_gemm_glu_hadamard(c):
    y = Near.of(activation(c, c.get("act_func", "swiglu"), _pre_activation(c)) * c.per_row("prob_tensor"))
    dtype, shape = np.dtype(c.get("d_dtype", BF16)), (len(c.spans), 1)
    c.tile("d_tensor", y, dtype)
    c.amax("amax_tensor", [y], shape, 0)
    signs = np.array([(-1) ** int(bit) for bit in reversed(f"{c.get('rht_sign_mask', 0):016b}")])
    transformed = _transformed(y.rounded(dtype).rounded(BF16), 0, f64(c.get("hadamard_tensor", SYLVESTER)) * signs)
    c.amax("post_rht_amax_tensor", [transformed], shape, 0)
    c.finish("c_tensor d_tensor amax_tensor post_rht_amax_tensor")


def grouped_gemm_glu_hadamard_quant(c):
    z, name, limit = _pre_activation(c), c.get("act_func", "swiglu"), c.get("glu_limit", np.inf)
    if name == "srelu":
        y = np.maximum(z, 0) ** 2
    else:
        g, u = sides_of(np.clip(z, -limit, limit), c.get("glu_layout"))
        y = (u * g * sigmoid(g) if name == "swiglu" else (u + 1) * g * sigmoid(1.702 * g)) * c.get("glu_alpha", 1.0)
    x = Near.of(y * c.per_row("prob_tensor")).rounded(BF16)
    rht_kind, rht_norm = E5M3 if c.scale_kind is E5M3 else E4M3, c.get("rht_norm_const", 1.0)
    if c.get("d_dtype", BF16) == FP4:
        c.quantized("d_tensor", "sfd_tensor", x, FP4, 1, c.get("norm_const", 1.0), size=16)
    else:
        c.tile("d_tensor", x, BF16)
    if c.get("rht_rowwise_dtype") is not None:
        across = _transformed(x, 1).rounded(BF16)
        if c["rht_rowwise_dtype"] == FP4:
            c.quantized("rht_rowwise_tensor", "sfrht_rowwise_tensor", across, FP4, 1, rht_norm, rht_kind, 16)
        else:
            c.tile("rht_rowwise_tensor", across, BF16)
    if c.get("rht_colwise_dtype") is not None:
        width, flat, flat_scales = y.shape[1], c.take("rht_colwise_tensor"), c.take("sfrht_colwise_tensor")
        codes = np.concatenate([flat[width * a : width * b].reshape(width, b - a).T for a, b in c.spans])
        scales = f64(from_group_atoms(flat_scales, width, c.spans, 16), rht_kind)
        check_blocks(
            "colwise",
            _transformed(x, 0).rounded(BF16),
            codes[..., None],
            scales[..., None],
            0,
            16,
            FP4,
            rht_kind,
            rht_norm,
        )
    c.finish(
        "c_tensor d_tensor sfd_tensor rht_rowwise_tensor sfrht_rowwise_tensor rht_colwise_tensor sfrht_colwise_tensor"
    )


def _gradient(c, y, sides, slack=0.0):
    """`slack` is what a rounding on the way may add to each element's error."""
    dtype, inputs = np.dtype(c.get("d_dtype", BF16)), c["a_tensor"].dtype
    slack = np.broadcast_to(slack, y.shape)
    c.both_ways("d_row_tensor", Near(y, Near.of(y).error + slack), dtype, inputs in FP8 and dtype in FP8)
    present = ["d_col_tensor"] * (inputs in TARGET) + ["sfd_row_tensor", "sfd_col_tensor"] * (inputs in FP8)
    for key in present if c.get("generate_d_col", True) else ():
        c.unwritten(key)
    if inputs in TARGET and dtype in (BF16, F16):
        c.amax("amax_tensor", sides, (len(c.spans), 2, 1) if len(sides) == 2 else (len(c.spans), 1))
    if c.get("generate_dbias"):
        sums, slacks = (np.stack([x[a:b].sum(0) for a, b in c.spans]) for x in (y, slack))
        Near(sums, Near.of(sums).error + slacks).check("dbias_tensor", c.take("dbias_tensor"), BF16)


def _recomputed_activation(c, y):
    """Returns the keys that it adds."""
    if c.get("activation_tensor") is not None:
        c.tile("activation_tensor", y, BF16)
        return " activation_tensor"
    if not c.get("generate_h"):
        return ""
    flat, width = c.take("sfh_col_tensor"), y.shape[1]
    assert flat.dtype == E8M0 and flat.shape == (len(c["a_tensor"]) * width // 32,)
    scales, norm = f64(from_group_atoms(flat, width, c.spans, 32))[..., None], c["norm_const_tensor"].item()
    check_blocks("h_tensor", Near.of(y), c.take("h_tensor")[c.rows], scales, 0, 32, c["d_dtype"], E8M0, norm)
    return " h_tensor sfh_col_tensor"


def grouped_gemm_dglu(
    c, keys="d_row_tensor d_col_tensor dprob_tensor dbias_tensor amax_tensor sfd_row_tensor sfd_col_tensor"
):
    name, incoming = c.get("act_func", "dswiglu")[1:], c.product() * c.per_expert("alpha_tensor") ** 2
    layout, scaled, prob, doubt = c.get("glu_layout"), c["a_tensor"].dtype in TARGET, c.per_row("prob_tensor"), 0.0
    if c.get("round_dgrad_to_input_dtype"):
        near = Near.of(incoming).rounded(c["a_tensor"].dtype)
        incoming, doubt = near.value, near.error
    beta = 1.0 if name == "geglu" and scaled else c.per_expert("beta_tensor", 1.0)
    f, df, h, dh = gate_terms(c, name, *sides_of(f64(c["c_tensor"])[c.rows] * beta, layout))
    terms = [prob * df * h, prob * f * dh]
    sides = [incoming * term for term in terms]
    _gradient(c, joined(*sides, layout), sides, joined(*(doubt * abs(term) for term in terms), layout))
    unweighted = c.get("prob_tensor") is None and c.get("dprob_tensor") is None
    if not (scaled and unweighted and "dbias_tensor" in keys):
        c.dprob(incoming * f * h, c.get("dprob_tensor", 0), doubt * abs(f * h))
    c.finish(keys + _recomputed_activation(c, prob * f * h))


discrete_grouped_gemm_dswiglu = grouped_gemm_dglu


def grouped_gemm_dswiglu(c):
    grouped_gemm_dglu(c, "d_row_tensor d_col_tensor dprob_tensor amax_tensor sfd_row_tensor sfd_col_tensor")


def grouped_gemm_dsrelu(c):
    incoming, (r, slope) = c.product() * c.per_expert("alpha_tensor"), rectified(c, f64(c["c_tensor"])[c.rows])
    y, again, dtype = (
        2 * r * slope * incoming * c.per_row("prob_tensor"),
        r * r * c.per_row("prob_tensor"),
        c.get("d_dtype", BF16),
    )
    _gradient(c, y, [y])
    c.dprob(r * r * incoming, c.get("dprob_tensor", 0))
    if c["a_tensor"].dtype in FP8 and dtype in FP8:
        c.quantized("d_srelu_tensor", "sfd_col_d_srelu_tensor", again, dtype, 0, c["norm_const_tensor"].item())
    else:
        c.tile("d_srelu_tensor", again, dtype)
    c.finish(
        "d_row_tensor d_col_tensor d_srelu_tensor dprob_tensor dbias_tensor amax_tensor sfd_row_tensor "
        "sfd_col_tensor sfd_col_d_srelu_tensor"
    )


def grouped_gemm_wgrad(c):
    def by_token(x, scales):
        if c.get("input_order") == "tensor_ragged" and x.strides[0] < x.strides[1]:
            flat, width = x.T.ravel(), x.shape[1]
            x = np.concatenate([flat[width * a : width * b].reshape(width, b - a).T for a, b in c.spans])
        if scales is None:
            return f64(x)
        return f64(x)[c.rows] * f64(from_group_atoms(scales.ravel(), x.shape[1], c.spans, c.size), c.scale_kind).repeat(
            c.size, 0
        )

    a, b = by_token(c["a_tensor"].T, c.get("sfa_tensor")), by_token(c["b_tensor"], c.get("sfb_tensor"))
    w = np.stack([a[start:end].T @ b[start:end] for start, end in c.spans])
    w *= np.reshape(f64(c.get("global_scale_a", 1.0)) * f64(c.get("global_scale_b", 1.0)), (-1, 1, 1))
    if c.get("accumulate_on_output"):
        w += f64(np.stack(c["wgrad_ptrs"]) if c.get("wgrad_ptrs") else c.get("wgrad_tensor", 0.0))
    Near.of(w).check("wgrad_tensor", c.take("wgrad_tensor"), np.dtype(c.get("wgrad_dtype", BF16)))
    c.finish("wgrad_tensor")


def check(fusion, arguments, results):
    globals()[fusion](Check(arguments, results))
