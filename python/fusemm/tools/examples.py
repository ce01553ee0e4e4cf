"""A small call of every fusion and layer, in NumPy: what `verify` compares and `precompile` compiles."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import fusemm

from ..formats.dtypes import BF16, E4M3, F16, F32, FP4
from ..layers.api import make_options
from ..layers.dense import LINEAR, MLP
from ..layers.experts import MOE
from ..layers.layer import Layer

Place = Callable[[Any], Any]  # Moves an array, or a list of arrays to be pointed at, to where the call should run.
Example = Callable[..., dict[str, Any]]  # Takes a `Place`, and may take `Sizes`.


class Sizes(NamedTuple):
    rows: int = 640
    n: int = 384
    k: int = 256
    ends: tuple[int, ...] = (70, 70, 327, 640)
    scaled_ends: tuple[int, ...] = (128, 128, 384, 640)  # For block-scaled inputs, whose groups start on atoms.


USUAL = Sizes()


def _normal(*shape: int, dtype: str = BF16, scale: float = 1.0) -> np.ndarray:
    return (np.random.default_rng(shape).standard_normal(shape) * scale).astype(F32).astype(dtype)


def _operands(inputs: str, experts: int, s: Sizes) -> dict[str, Any]:
    a, b = _normal(1, s.rows, s.k, dtype=F32), _normal(experts, s.n, s.k, dtype=F32, scale=s.k**-0.5)
    if not inputs.startswith(("mx", "nv")):
        return {"a_tensor": a.astype(inputs).transpose(1, 2, 0), "b_tensor": b.astype(inputs).transpose(1, 2, 0)}
    format_name: Any = inputs
    qa, qb = fusemm.quantize(a, format_name), fusemm.quantize(b, format_name)
    scales = {"sfa_tensor": qa.scales, "sfb_tensor": qb.scales, "sf_vec_size": qa.block_size}
    return {"a_tensor": qa.data, "b_tensor": qb.data, **scales}


def _call(fusion: str, place: Place, arguments: dict[str, Any]) -> dict[str, Any]:
    placed = {name: place(x) if isinstance(x, np.ndarray | list) else x for name, x in arguments.items()}
    return dict(getattr(fusemm, f"{fusion}_wrapper_sm100")(**placed).items())


def _dense(fusion: str, inputs: str, place: Place, s: Sizes = USUAL, **options: Any) -> dict[str, Any]:
    arguments = _operands(inputs, 1, s) | options
    if "srelu" in fusion:
        arguments["prob_tensor"] = _normal(s.rows, 1, 1, dtype=F32)
    if "dsrelu" in fusion:
        arguments["c_tensor"] = _normal(s.rows, s.n, 1)
    return _call(fusion, place, arguments)


def _grouped(
    fusion: str, inputs: str, place: Place, s: Sizes = USUAL, pointers: bool = False, **options: Any
) -> dict[str, Any]:
    ends = np.array(s.ends if inputs == BF16 else s.scaled_ends, np.int32)
    factors = 1 + _normal(len(ends), dtype=F32, scale=0.2)
    arguments: dict[str, Any] = {} if fusion == "grouped_gemm" else {"sfa_tensor": None}
    arguments |= _operands(inputs, len(ends), s) | {"padded_offsets": ends, "alpha_tensor": factors} | options
    arguments |= {"prob_tensor": _normal(s.rows, 1, 1, dtype=F32)}
    if inputs == "mxfp8":
        arguments |= {"d_dtype": E4M3, "norm_const_tensor": np.ones(1, F32)}
    if fusion.endswith(("dglu", "dswiglu", "dsrelu")):
        gated = fusion.endswith("glu")
        arguments |= {"c_tensor": _normal(s.rows, s.n * (1 + gated), 1)} | ({"beta_tensor": factors} if gated else {})
        arguments |= {} if fusion == "grouped_gemm_dswiglu" else {"dprob_tensor": None}
    if pointers or fusion.startswith("discrete"):
        b = arguments.pop("b_tensor")
        arguments |= {"n": s.n, "b_dtype": b.dtype, "b_ptrs": [*np.moveaxis(b, -1, 0)]}
        if "sfb_tensor" in arguments:
            arguments["sfb_ptrs"] = [*np.moveaxis(arguments.pop("sfb_tensor"), -1, 0)]
    return _call(fusion, place, arguments)


def _wgrad(fusion: str, place: Place, s: Sizes = USUAL) -> dict[str, Any]:
    operands = {
        "a_tensor": _normal(s.rows, s.n).T,
        "b_tensor": _normal(s.rows, s.k),
        "sfa_tensor": None,
        "sfb_tensor": None,
    }
    return _call(fusion, place, operands | {"offsets_tensor": np.array(s.ends, np.int32)})


def _rope(fusion: str, place: Place, s: Sizes = USUAL) -> dict[str, Any]:
    angles = _normal(s.rows, 64, dtype=F32)
    tables = {"cos": np.cos(angles).astype(BF16), "sin": np.sin(angles).astype(BF16)}
    return _call(fusion, place, {"x": _normal(s.rows, s.k), "w": _normal(s.n, s.k), **tables})


def _layer(name: str, place: Place, s: Sizes = USUAL) -> dict[str, Any]:
    layers: dict[str, Layer] = {"linear": LINEAR, "mlp": MLP, "moe": MOE}
    layer, stack = layers[name], (len(s.ends),) * (name == "moe")
    known = {
        "x": _normal(s.rows, s.k),
        "w": _normal(s.n, s.k, scale=0.1),
        "w_up": _normal(*stack, s.n, s.k, scale=0.1),
        "w_down": _normal(*stack, s.k, s.n // 2, scale=0.1),
        "expert_weights": _normal(s.rows, 2),
        "expert_ids": np.random.default_rng(0).integers(0, len(s.ends), (s.rows, 2)),
    }
    arrays = {key: place(known[key]) for key in layer.inputs if key in known}
    options = make_options("swiglu", "halves", False, 0)
    inference, saved = (layer.run_forward(arrays, options, save) for save in (False, True))
    wanted = tuple(key for key in layer.differentiable if key in arrays)
    grad = place(_normal(s.rows, s.n // 2 if name == "linear" else s.k, scale=0.5))
    return inference | layer.run_backward(arrays | saved | {"grad": grad}, options, wanted)


def _table() -> list[tuple[str, str, Any, dict[str, Any]]]:
    """Name, input format, builder and options. Tiles and clusters vary, as Blackwell's mainloop follows them."""
    narrow = {"ab12_dtype": BF16, "c_dtype": BF16}
    return [
        ("gemm_swiglu", BF16, _dense, narrow),
        ("gemm_swiglu", F16, _dense, {"mma_tiler_mn": (256, 192), "cluster_shape_mn": (2, 2)}),
        ("gemm_swiglu", F32, _dense, {}),
        ("gemm_swiglu", E4M3, _dense, {"cluster_shape_mn": (1, 2)}),
        ("gemm_amax", "mxfp8", _dense, {}),
        ("gemm_amax", "mxfp4", _dense, {"mma_tiler_mn": (128, 256)}),
        ("gemm_srelu", "nvfp4", _dense, {}),
        ("gemm_dsrelu", "mxfp8", _dense, {}),
        ("gemm_proj_rope_mxfp8", "", _rope, {}),
        ("grouped_gemm", BF16, _grouped, {"pointers": True}),
        ("grouped_gemm_glu", BF16, _grouped, {"generate_c": True}),
        ("grouped_gemm_swiglu", "mxfp8", _grouped, {}),
        ("discrete_grouped_gemm_swiglu", "mxfp8", _grouped, {}),
        ("grouped_gemm_srelu", "nvfp4", _grouped, {}),
        ("grouped_gemm_quant", "mxfp4", _grouped, {}),
        ("grouped_gemm_glu_hadamard", "nvfp4", _grouped, {}),
        ("grouped_gemm_glu_hadamard_quant", "nvfp4", _grouped, {"d_dtype": FP4, "rht_colwise_dtype": FP4}),
        ("grouped_gemm_dglu", BF16, _grouped, {"generate_dbias": True}),
        ("grouped_gemm_dswiglu", "mxfp8", _grouped, {}),
        ("discrete_grouped_gemm_dswiglu", "mxfp8", _grouped, {}),
        ("grouped_gemm_dsrelu", "mxfp8", _grouped, {}),
        ("grouped_gemm_wgrad", "", _wgrad, {}),
        *((name, "", _layer, {}) for name in ("linear", "mlp", "moe")),
    ]


EXAMPLES: dict[str, Example] = {
    f"{name}:{inputs}".rstrip(":"): partial(build, name, *filter(None, [inputs]), **options)
    for name, inputs, build, options in _table()
}


def select(only: list[str] | None) -> list[str]:
    known = sorted({label.partition(":")[0] for label in EXAMPLES})
    if unknown := set(only or ()) - set(known):
        raise ValueError(f"--only must name some of {', '.join(known)}; got {', '.join(sorted(unknown))}")
    return [label for label in EXAMPLES if not only or label.partition(":")[0] in only]


def on_host(array: Any) -> Any:
    """The `Place` for NumPy. The caller's list keeps the targets of a pointer array alive."""
    return np.array([target.ctypes.data for target in array], np.int64) if isinstance(array, list) else array
