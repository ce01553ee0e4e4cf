"""fusemm under `jax.jit`, against XLA, against Pallas, and against itself in torch.

`python -m benchmarks.jax_suites` searches the configs of Pallas's ragged dot again and rewrites `pallas_configs.json`.
"""

import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import torch

import fusemm

from . import data, timing
from .contest import OURS, Contest, Entrant
from .data import Workload, from_halves, to_halves
from .layer_suites import moe_inputs, training_step

WINNERS = Path(__file__).with_name("pallas_configs.json")
PALLAS_KEYS = ("block_m", "block_n", "block_k", "max_concurrent_steps", "grid_block_n")
PALLAS_SPACE = [
    (m, n, 64, steps, band)
    for m, n in ((64, 128), (64, 256), (128, 128), (192, 128))
    for steps in (2, 4)
    for band in (2, 4)
]


def _arrays(*tensors) -> list:
    torch.cuda.synchronize()
    return [jnp.from_dlpack(tensor.detach().contiguous()) for tensor in tensors]


def _tensors(result) -> list:
    return [torch.from_dlpack(array) for array in jax.block_until_ready(jax.tree.leaves(result))]


def _entrant(function, *arrays, comparable=_tensors) -> Entrant:
    return Entrant(partial(jax.jit(function), *arrays), comparable)


def _pallas(choice, x, weights, sizes):
    from jax.experimental.pallas.ops.gpu.ragged_dot_mgpu import ragged_dot

    return ragged_dot(x, weights, group_sizes=sizes, **dict(zip(PALLAS_KEYS, choice, strict=True)))


def _ragged_operands(w: Workload):
    return _arrays(w.x, w.w_up.mT, w.offsets.diff())


def _best_pallas(w: Workload):
    return partial(_pallas, json.loads(WINNERS.read_text())[w.name])


def _swiglu(product, *operands):
    pre = product(*operands)
    gate, up = jnp.split(pre, 2, -1)
    return pre, jax.nn.silu(gate) * up


def forward(w: Workload) -> Contest:
    def in_halves(result):
        pre, activation = _tensors(result)
        return to_halves(pre, "blocks32", -1).roll(0 if w.experts else w.intermediate, 1), activation

    def grouped(x, weights, ends, alpha, prob):
        results = fusemm.grouped_gemm_glu_jax_sm100(x, ends, alpha, weights, 2 * w.intermediate, prob, generate_c=True)
        return results[::-1]  # The pre-activation first, as the dense fusion has it.

    if w.experts:
        ones = torch.ones_like(w.prob)
        ours = grouped, *_arrays(w.x, from_halves(w.w_up, "blocks32", -2), w.ends, ones[: w.experts], ones)
        peer = _entrant(partial(_swiglu, _best_pallas(w)), *_ragged_operands(w))
    else:
        dense = partial(fusemm.gemm_swiglu_jax_sm100, ab12_dtype=jnp.bfloat16, c_dtype=jnp.bfloat16)
        ours = dense, *_arrays(w.x, from_halves(w.w_up.roll(w.intermediate, 0), "blocks32", -2))
        peer = _entrant(partial(_swiglu, lambda x, weights: x @ weights.T), *_arrays(w.x, w.w_up))
    return Contest(
        2 * w.unit_flops, {OURS: _entrant(*ours, comparable=in_halves), "XLA or Pallas": peer}, timing.by_clock
    )


def ragged_dot(w: Workload) -> Contest:
    operands = _ragged_operands(w)
    rivals = {OURS: fusemm.jax.ragged_dot, "Pallas": _best_pallas(w)}
    return Contest(2 * w.unit_flops, {name: _entrant(f, *operands) for name, f in rivals.items()}, timing.by_clock)


def moe(w: Workload) -> Contest:
    def step(dy, x, w_up, w_down, ids, weights):
        y, pullback = jax.vjp(
            lambda x, w_up, w_down, weights: fusemm.moe(x, w_up, w_down, ids, weights), x, w_up, w_down, weights
        )
        return y, *pullback(dy)

    dy, inputs = moe_inputs(w)
    inputs = (*inputs[:3], inputs[3].int(), inputs[4])
    entrants = {
        OURS: _entrant(step, *_arrays(dy, *inputs)),
        "fusemm in torch": Entrant(partial(training_step, fusemm.moe, dy, *inputs)),
    }
    return Contest(9 * w.unit_flops, entrants, timing.by_clock)


def compile_space(w: Workload) -> dict:
    shapes = ((w.rows, w.hidden), (w.experts, w.hidden, 2 * w.intermediate))
    operands = [
        *(jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in shapes),
        jax.ShapeDtypeStruct((w.experts,), jnp.int32),
    ]
    fitting = [choice for choice in PALLAS_SPACE if 2 * w.intermediate % (choice[1] * choice[4]) == 0]
    with ThreadPoolExecutor() as pool:
        jobs = {choice: pool.submit(jax.jit(partial(_pallas, choice)).lower(*operands).compile) for choice in fitting}
    return {choice: job.result() for choice, job in jobs.items()}


def search(spaces: dict) -> None:
    winners = {}
    for w in data.load("grouped"):
        operands = _ragged_operands(w)
        runs = {choice: partial(function, *operands) for choice, function in spaces[w.name].items()}
        times = timing.interleave(runs, rounds=2, burst_ms=15, timer=timing.by_clock)
        winners[w.name] = min(times, key=times.get)
        print(w.name, [(choice, round(times[choice], 3)) for choice in sorted(times, key=times.get)[:3]])
    WINNERS.write_text(json.dumps(winners).replace('], "', '],\n "') + "\n")


if __name__ == "__main__":
    search({w.name: compile_space(w) for w in data.load("grouped")})
