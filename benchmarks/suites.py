"""Every suite: its title, what sets up its contests, and on which workloads. Listing them loads no framework."""

import importlib
from typing import Any, NamedTuple


class Workloads(NamedTuple):
    """Where a suite's workloads come from. Calling it gives them."""

    families: tuple[str, ...]  # Of `workloads.json`.
    drawn: tuple[str, ...] = ()  # The kinds of model that a seed draws from instead.
    vary: str | None = None  # The function of `data` that turns each into several.
    large: bool = False  # Leaves out those for decoding.
    first: int | None = None  # Takes only that many.

    def __call__(self, seed: int | None = None) -> list[Any]:
        from . import data

        if seed is None:
            found = [w for w in data.load(*self.families) if not (self.large and w.decode)][: self.first]
        else:
            found = [w for kind in self.drawn for w in data.draw(kind, seed)]
        return [variant for w in found for variant in getattr(data, self.vary)(w)] if self.vary else found


class Suite(NamedTuple):
    """One table of the results."""

    title: str
    contest: str  # The module and function that set up one workload's contest. Importing some takes seconds.
    workloads: Workloads
    remark: str = ""  # Stands above its table.
    compiles_peers: bool = True  # With torch.compile, whose state must then be reset between workloads.
    peers: tuple[str, ...] = ()  # The optional ones, of `peers.MODULES`.
    quack_kernels: tuple[str, ...] = ()  # Those that need a config for each shape.
    warms: bool = True  # Whether `--jobs` may run it beside others.

    def set_up(self, workload: Any, **options: Any) -> Any:
        """The workload's `Contest`."""
        module, function = self.contest.split(".")
        return getattr(importlib.import_module(f".{module}", __package__), function)(workload, **options)


def _family(name: str) -> Workloads:
    return Workloads((name,))


_BOTH = ("dense", "grouped")
_ALL = Workloads(_BOTH, _BOTH)
_DENSE = Workloads(("dense",), ("dense",))
_LARGE_DENSE = _DENSE._replace(large=True)
_LARGE_GROUPED = Workloads(("grouped",), ("grouped",), large=True)
_MOE_DECODE = Workloads(("moe-decode",), ("grouped",), "by_tokens")

SUITES = {
    "forward": Suite(
        "SwiGLU GEMM, pre-activation stored",
        "kernel_suites.forward",
        _ALL,
        "Every peer also stores the pre-activation. The bare GEMM does less work and is only a yardstick. The two "
        "decode rows are bound by memory. The dense one needs an idle host, or torch.compile waits for it.",
        peers=("QuACK",),
        quack_kernels=("act", "dense_act"),
    ),
    "dglu": Suite(
        "dSwiGLU GEMM",
        "kernel_suites.dglu",
        _LARGE_GROUPED._replace(drawn=_BOTH),
        "Like QuACK's, our kernel here also stores the activation. The public wrapper does not.",
        peers=("QuACK",),
        quack_kernels=("dact", "dense_dact"),
    ),
    "wgrad": Suite(
        "Weight gradient",
        "kernel_suites.wgrad",
        _LARGE_GROUPED._replace(drawn=_BOTH),
        "With a few hundred rows for each expert, most of the time goes to storing the result.",
        peers=("QuACK",),
        quack_kernels=("wgrad", "dense_wgrad"),
    ),
    "grouped-gemm": Suite(
        "Plain grouped GEMM",
        "kernel_suites.grouped_gemm",
        _LARGE_GROUPED._replace(vary="by_projection"),
        "Every group is padded to a multiple of 256 rows, as cuDNN frontend needs, and TFLOP/s count those rows. Both "
        "sides run close to the rate that cuBLAS sustains. What fusemm gains is that it needs no padding.",
        compiles_peers=False,
        peers=("cuDNN frontend",),
    ),
    "moe": Suite(
        "MoE layer, forward and backward",
        "layer_suites.moe",
        _LARGE_GROUPED,
        'Routing included. "MiB held" is what stays allocated between the forward and the backward pass. The '
        "QuACK columns are a layer that we built from its kernels.",
        peers=("QuACK", "SonicMoE"),
        quack_kernels=("gather_act", "down", "gather_dact", "gather_wgrad_down", "gather_wgrad_up", "dx"),
    ),
    "lora": Suite(
        "MoE layer with adapters, forward and backward",
        "layer_suites.lora",
        _LARGE_GROUPED,
        "Adapters of rank 16 on both projections, over frozen weights in each format. The time is that of the frozen "
        "bf16 layer without them: its forward pass, and the gradients of the tokens and the router's weights.",
        compiles_peers=False,
    ),
    "decode": Suite(
        "Decoding with quantised weights",
        "decode_suites.linear",
        Workloads(("decode",), ("dense",), "by_projection_and_tokens"),
        "`fusemm.linear` with bf16 tokens, and with SwiGLU unless a row names a projection. The time is that with bf16 "
        "weights. With few tokens, quantised weights are bound by the instructions that expand them, so they gain less "
        "where memory is faster. From about 128 tokens on, the tensor cores set the time, and not the bound.",
        compiles_peers=False,
    ),
    "moe-decode": Suite(
        "Decoding with a whole MoE layer",
        "decode_suites.moe",
        _MOE_DECODE,
        "The whole of `fusemm.moe`, sorting included, replayed as a CUDA graph. The time is that with bf16 weights. "
        "INT4 has groups of 128. vLLM's FP8 layer rounds its tokens to FP8, which ours does only in the last column.",
        compiles_peers=False,
        peers=("vLLM", "triton_kernels"),
    ),
    "portable-decode": Suite(
        "The same layer on the portable mainloop",
        "decode_suites.portable_moe",
        _MOE_DECODE._replace(first=1),
        "The kernels of SM80, forced on this GPU, with bf16 weights too.",
        compiles_peers=False,
    ),
    "route": Suite(
        "The router's softmax and top-k",
        "decode_suites.route",
        _MOE_DECODE,
        "`fusemm.route` as a CUDA graph. Most of either time is that of launching a graph.",
        compiles_peers=False,
        peers=("vLLM",),
    ),
    "fp8-gemm": Suite(
        "Block-scaled FP8 GEMM",
        "fp8_suites.gemm",
        _ALL._replace(large=True, vary="by_projection"),
        'The GEMM of `precision="fp8"` alone. Both sides get the same quantised tokens and weights, and DeepGEMM '
        "gets them padded. The error is the norm of the difference from float64 on those operands, over the result's. "
        "Rounding the result to bf16 is 1.66 thousandths of it. What limits our kernel is the wait for each chunk's "
        "MMAs before its sum can be scaled.",
        compiles_peers=False,
        peers=("DeepGEMM",),
    ),
    "moe-fp8": Suite(
        "MoE layer with block FP8 weights, forward",
        "fp8_suites.moe_forward",
        _LARGE_GROUPED,
        "Routing and the quantising of tokens included. The time is that with bf16 weights. A column that names "
        'another format has weights in that, and `precision="fp8"`.',
        compiles_peers=False,
        peers=("vLLM",),
    ),
    "fp8-step": Suite(
        "MoE layer in FP8, forward and backward",
        "fp8_suites.step",
        _LARGE_GROUPED,
        '`precision="fp8"` on bf16 weights, with and without `fp8_copies` of them. The time is that in bf16.',
        compiles_peers=False,
    ),
    "scaled": Suite(
        "Block-scaled inputs beside our bf16",
        "format_suites.scaled",
        _ALL,
        "The forward fusion with tokens and weights both quantised from the bf16 data, whose time is shown. Quantised "
        "values draw less power, which can repay expanding them. The grouped MXFP8 fusion does more work than the "
        'others: its API makes it quantise the result along both axes. `precision="fp8"` first converts every weight, '
        "which few rows do not repay.",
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
    "generate": Suite(
        "Generating from a whole Qwen3-30B-A3B",
        "whole_models.generate",
        _family("generate"),
        "transformers' `generate` for one sequence: a prompt of 16 tokens, then 128 more, each by a CUDA graph of the "
        "uncompiled model. Weights are made up. Our experts are MXFP4, and transformers' own are bf16.",
        compiles_peers=False,
        warms=False,
    ),
    "finetune": Suite(
        "Fine-tuning a whole gpt-oss-120b",
        "whole_models.finetune",
        _family("finetune"),
        "A step of AdamW on 2,048 tokens through `patch` and peft, with gradient checkpointing. The experts are made "
        "up, frozen and MXFP4. Both of their projections have bf16 adapters of rank 16. The peak includes the model.",
        compiles_peers=False,
        warms=False,
    ),
    "published": Suite(
        "MoE layer on SonicMoE's shapes",
        "layer_suites.published",
        _family("published"),
        "For H100, arXiv 2512.14080 reports about 370/405, 430/460, 560/570 and 595/590 TFLOP/s, forward/backward. Its "
        "code is a peer in `moe`, and was not run on these shapes.",
    ),
    "jax-forward": Suite("SwiGLU GEMM under jax.jit", "jax_suites.forward", Workloads(_BOTH)),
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
    "cold-start": Suite(
        "A process's first MoE training step",
        "overhead_suites.cold_start",
        _family("cold-start"),
        "One process starts from an empty cache of kernels, and a second from what the first left. Python's own cache "
        "of bytecode is filled, as pip leaves it. Without that, the two took 11.1 and 3.9 seconds.",
        compiles_peers=False,
        warms=False,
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
