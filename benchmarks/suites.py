"""Every suite: its title, what sets up its contests, and on which workloads. Listing them loads no framework."""

import importlib
from collections.abc import Callable
from typing import Any, NamedTuple


class Suite(NamedTuple):
    """One table of the results."""

    title: str
    contest: str  # The module and function that set up one workload's contest. Importing some takes seconds.
    workloads: Callable[[], list[Any]]
    remark: str = ""  # Stands above its table.
    compiles_peers: bool = True  # With torch.compile, whose state must then be reset between workloads.

    def set_up(self, workload: Any, **options: Any) -> Any:
        """The workload's `Contest`."""
        module, function = self.contest.split(".")
        return getattr(importlib.import_module(f".{module}", __package__), function)(workload, **options)


def _family(*families: str, decode: bool | None = None) -> Callable[[], list[Any]]:
    """The workloads of these families of `workloads.json`: all, or those that are or are not for decoding."""

    def load() -> list[Any]:
        from . import data

        return [w for w in data.load(*families) if decode in (None, w.decode)]

    return load


_ALL = _family("dense", "grouped")
_DENSE = _family("dense")
_LARGE_DENSE = _family("dense", decode=False)
_LARGE_GROUPED = _family("grouped", decode=False)

SUITES = {
    "forward": Suite(
        "SwiGLU GEMM, pre-activation stored",
        "kernel_suites.forward",
        _ALL,
        "Every peer also stores the pre-activation. The bare GEMM does less work and is only a yardstick. The two "
        "decode rows are bound by memory.",
    ),
    "dglu": Suite(
        "dSwiGLU GEMM",
        "kernel_suites.dglu",
        _LARGE_GROUPED,
        "Like QuACK's, our kernel here also stores the activation. The public wrapper does not.",
    ),
    "wgrad": Suite("Weight gradient", "kernel_suites.wgrad", _LARGE_GROUPED),
    "moe": Suite(
        "MoE layer, forward and backward",
        "layer_suites.moe",
        _LARGE_GROUPED,
        'Routing included. "MiB held" is what stays allocated between the forward and the backward pass.',
    ),
    "decode": Suite(
        "Decoding with quantised weights",
        "format_suites.decode",
        _family("dense", "grouped", decode=True),
        "`fusemm.linear` with SwiGLU and bf16 tokens. The time is that with bf16 weights. With 64 tokens, as in "
        "`llama3-8b-decode`, FP4 is bound by expanding and multiplying, so it gains less where memory is faster.",
    ),
    "moe-decode": Suite(
        "A Qwen3-30B-A3B layer with quantised weights",
        "format_suites.moe_decode",
        _family("moe-decode"),
        "The whole of `fusemm.moe`, routing included, replayed as a CUDA graph. The time is that with bf16 weights. "
        "INT4 has groups of 128.",
        compiles_peers=False,
    ),
    "portable-decode": Suite(
        "The same layer on the portable mainloop",
        "format_suites.portable_moe_decode",
        _family("moe-decode"),
        "The kernels of SM80, forced on this GPU, with bf16 weights too.",
        compiles_peers=False,
    ),
    "moe-fp8": Suite(
        "MoE layer with block FP8 weights, forward",
        "format_suites.moe_fp8",
        _LARGE_GROUPED,
        "Routing and the quantising of tokens included. The time is that with bf16 weights.",
        compiles_peers=False,
    ),
    "scaled": Suite(
        "Block-scaled inputs beside our bf16",
        "format_suites.scaled",
        _ALL,
        "The forward fusion with tokens and weights both quantised from the bf16 data, whose time is shown. Quantised "
        "values draw less power, which can repay expanding them. The grouped MXFP8 fusion does more work than the "
        "others: its API makes it quantise the result along both axes.",
    ),
    "fp8": Suite(
        "SwiGLU GEMM from plain FP8",
        "format_suites.fp8",
        _LARGE_DENSE,
        "The peer is `torch._scaled_mm` followed by the compiled epilogue.",
    ),
    "growth": Suite(
        "Ten times the rows",
        "layer_suites.growth",
        _family("growth"),
        "A training step of `mlp` and of `moe`: time and peak memory at ten times the rows, over those at the size "
        "timed here.",
    ),
    "mlp": Suite(
        "Dense MLP, forward and backward",
        "layer_suites.mlp",
        _DENSE,
        "The decode row is bound by host time, not by the GPU, and raises the mean.",
    ),
    "model": Suite(
        "Four Qwen3-30B-A3B decoder layers in transformers",
        "model_suite.model",
        _family("model"),
        "Against transformers' own experts. Decoding is bound by host time, so its ratios move from run to run.",
    ),
    "published": Suite(
        "MoE layer on SonicMoE's shapes",
        "layer_suites.published",
        _family("published"),
        "For H100, arXiv 2512.14080 reports about 370/405, 430/460, 560/570 and 595/590 TFLOP/s, forward/backward. We "
        "did not run its code.",
    ),
    "jax-forward": Suite("SwiGLU GEMM under jax.jit", "jax_suites.forward", _ALL),
    "jax-ragged-dot": Suite(
        "ragged_dot", "jax_suites.ragged_dot", _family("grouped"), "`jax.lax.ragged_dot` is not timed."
    ),
    "jax-moe": Suite("MoE layer under jax.jit", "jax_suites.moe", _LARGE_GROUPED),
    "custom": Suite(
        "A user's gated activation",
        "extension_suites.custom",
        _DENSE,
        "A softsign gate written with `@fusemm.epilogue`.",
    ),
    "splines": Suite(
        "Spline sampling of a 192-cubed volume",
        "extension_suites.splines",
        _family("splines"),
        "One float32 channel and a smooth deformation. The cubic peer is CuPy's `map_coordinates` without its "
        "prefilter.",
    ),
    "routing": Suite(
        "MoE layer with many experts that no token chose",
        "overhead_suites.routing",
        _family("routing"),
        "The forward pass of a narrow layer, whose 8,192 tokens each choose 8 of the first 64 experts. Experts that "
        "nobody chose should cost little.",
        compiles_peers=False,
    ),
    "host": Suite(
        "Host time of a call",
        "overhead_suites.host",
        _family("host"),
        "The time until a warm call returns. `torch.mm` is a yardstick, and does less. A baseline is the first "
        "release. Two runs of the same code differed by up to 13% in a ratio.",
        compiles_peers=False,
    ),
    "portable": Suite(
        "The portable mainloop, plain GEMM",
        "kernel_suites.portable",
        _LARGE_DENSE,
        "The kernels of SM80, forced on this GPU.",
    ),
}
