"""Configs and tile orders change the speed and never the bits; the choice among them; and tuning."""

import json
import os
from dataclasses import replace
from unittest import mock

import cases
import jax
import numpy as np
import oracle
import plain
import pytest
import torch
from libraries import bits, library
from test_architectures import compiled_ptx
from test_layers import jax_moe, results

import fusemm
from fusemm.backends.cute import tuned
from fusemm.backends.cute.core.order import Order
from fusemm.backends.cute.lowering import Lowering, always
from fusemm.backends.cute.sm90 import config
from fusemm.backends.cute.spec import Choice
from fusemm.engine import operation
from fusemm.formats.layouts import COLUMNS, ROWS
from fusemm.program.steps import FusedStep
from fusemm.runtime import device
from fusemm.runtime.targets import Target
from fusemm.tools import tuning
from fusemm.tools.forcing import forcing
from fusemm.tools.synthetic import views_of

H100, GPU = Target("sm_90a", 132), device.Facts("NVIDIA H100", (9, 0), 132)
SWAPPED = [option for option in config.CONFIGS if option.swapped]
FORMATS = ("mxfp8", "mxfp4", "nvfp4")


def label(option):
    return option.name


def product(rows, width=256, depth=256, packing=None, experts=0, dtype=oracle.BF16, activation="swiglu"):
    """The step of a gated `linear`, resized without the memory."""
    weights = np.ones((*[experts][: bool(experts)], 64, 128), dtype)
    ends = np.full(experts, 4, np.int32) if experts else None
    with operation.recording() as programs:
        given = fusemm.quantize(weights, packing) if packing else weights
        fusemm.linear(np.ones((4, 128), dtype), given, activation=activation, group_ends=ends)
    step = next(step for step in programs[-1].steps if isinstance(step, FusedStep) and step.a)
    return replace(step, problem=step.problem._replace(rows=rows, columns=width, depth=depth))


def weight_gradient(rows_in_a_group, groups=256, height=1536):
    """The step, resized without the memory."""
    x = np.ones((8, 64), oracle.BF16)
    with operation.recording() as programs:
        fusemm.grouped_gemm_wgrad_wrapper_sm100(x.T, x, None, None, np.full(groups, 8, np.int32))
    step = next(step for step in programs[-1].steps if isinstance(step, FusedStep) and step.a)
    return replace(step, problem=step.problem._replace(rows=height, columns=2048, depth=rows_in_a_group * groups))


@pytest.mark.parametrize("forced", config.CONFIGS, ids=label)
def test_each_config_compiles(forced, tmp_path):
    packing = (None, *FORMATS)[SWAPPED.index(forced) % 4] if forced.swapped else None
    narrow = {"width": 16, "activation": None} if forced in config.NARROW else {}
    step = weight_gradient(100) if forced in config.SHALLOW else product(512, packing=packing, experts=2, **narrow)
    launch = Lowering([step], H100, prefer=always(Choice(forced))).launches[-1]
    assert launch.kernel.config == forced
    compiled_ptx(launch, H100, tmp_path)


@pytest.mark.gpu
@pytest.mark.parametrize("forced", [x for x in config.CONFIGS if x not in config.NARROW], ids=label)
def test_every_config_gives_the_same_right_bits(forced):
    lib = library("torch-cuda")
    glu = cases.grouped("grouped_gemm_glu", "bf16", (257, 255), 640, 256, spare=0, generate_c=True)
    arrays, _ = plain.inputs("moe", tokens=(6000,), hidden=520, inner=328)

    def layer():  # The router's gradient is a sum over tiles, whose width sets its rounding.
        return {name: bits(x) for name, x in results(lib, fusemm.moe, arrays).items() if name != "expert_weights"}

    usual = layer()
    for order in (Order(2, dynamic=True), Order(16, dynamic=False)):
        with forcing(Choice(forced, order)):
            oracle.check(*glu, lib.run(*glu))
            np.testing.assert_equal(layer(), usual)


@pytest.mark.parametrize(("rows", "stages", "slots"), [(160, 4, 8), (2048, 5, 3)])
def test_the_weight_gradient_of_small_groups_trades_a_stage_for_stores(rows, stages, slots):
    memory = Lowering([weight_gradient(rows)], H100).launches[-1].kernel.k_loop.memory
    assert (memory.stages, memory.staging.stores) == (stages, slots)


@pytest.mark.parametrize("rows", [200, 400])
@pytest.mark.parametrize(("height", "tile"), [(1024, "128x192p+8"), (1536, "192x128p+8")])
def test_the_weight_gradient_of_small_groups_avoids_a_tile_that_is_mostly_empty(rows, height, tile):
    assert Lowering([weight_gradient(rows, height=height)], H100).launches[-1].kernel.config.name == tile


@pytest.mark.gpu
@pytest.mark.parametrize("forced", config.SHALLOW, ids=label)
def test_a_shallow_config_gives_the_bits_of_the_others(forced):
    a, b = (torch.randn(3000, width, device="cuda", dtype=torch.bfloat16) for width in (904, 1096))
    ends = torch.randint(3000, (40,), device="cuda").sort().values.int()

    def gradient_with(option, order):
        with forcing(Choice(option, order)):
            return fusemm.grouped_gemm_wgrad_wrapper_sm100(a.T, b, None, None, ends)["wgrad_tensor"]

    for order in (Order(2, dynamic=True), Order(16, dynamic=False)):
        assert torch.equal(gradient_with(forced, order), gradient_with(config.CONFIGS[0], order))


@pytest.mark.parametrize(
    ("walk", "rows", "width", "activation", "band"),
    [
        (ROWS, 16384, 2304, None, 2),
        (ROWS, 16384, 2304, "swiglu", 16),  # Its weights have twice that many rows.
        (ROWS, 2304, 16384, None, 16),
        (COLUMNS, 2304, 16384, None, 2),
        (COLUMNS, 16384, 2304, None, 16),
    ],
)
def test_a_dense_product_that_is_narrow_across_the_walk_gets_thin_bands(walk, rows, width, activation, band):
    option = next(x for x in config.CONFIGS if x.walk == walk)
    step = product(rows, width, 8192, activation=activation)
    assert Lowering([step], H100, prefer=always(Choice(option))).launches[-1].args.order.band == band


def test_an_adapters_product_gets_a_narrow_tile():
    (*_, launch) = Lowering([product(65536, 16, 2048, experts=128, activation=None)], H100).launches
    assert launch.kernel.config in config.NARROW


@pytest.mark.gpu
@pytest.mark.parametrize("forced", config.NARROW, ids=label)
def test_a_narrow_tile_gives_the_bits_of_a_wide_one(forced):
    x, w = (torch.randn(shape, device="cuda", dtype=torch.bfloat16) for shape in ((9000, 328), (3, 24, 328)))
    ends = torch.tensor([5, 700, 8999], dtype=torch.int32, device="cuda")

    def product_with(option):
        with forcing(Choice(option)):
            return fusemm.linear(x, w, group_ends=ends)

    assert torch.equal(product_with(forced), product_with(config.CONFIGS[0]))


@pytest.mark.parametrize(
    ("packing", "dtype"), [*((name, torch.bfloat16) for name in FORMATS), ("mxfp4", torch.float16)]
)
def test_a_token_gets_the_same_bits_from_quantised_weights_in_any_batch(where, packing, dtype):
    """K ends inside a stage and a word of scales, and the up half starts inside an atom of them."""
    random = torch.Generator().manual_seed(0)
    x, w = (torch.randn(shape, generator=random).to(where, dtype) for shape in ((300, 416), (3, 2 * 200, 416)))
    weights = fusemm.quantize(w * 2.0 ** torch.arange(-7, 6, device=where).repeat_interleave(32), packing)
    padding = weights.scales.view(torch.uint8)  # Past the last block and the last row, it may hold NaN.
    padding[:, :, :, 416 // weights.block_size % 4 :, -1] = padding[400 % 32 :, :, -1] = 0xFF

    def layer(rows, given):
        ends = torch.tensor([0, min(rows, 5), rows], dtype=torch.int32, device=where)
        return fusemm.linear(x[:rows] / 512, given, activation="swiglu", group_ends=ends)

    wanted = layer(300, fusemm.dequantize(weights).to(dtype))
    assert wanted.isfinite().all()
    for forced, rows in zip((*SWAPPED, config.CONFIGS[0]), (1, 20, 33, 7, 64, 65, 300, 300), strict=True):
        with forcing(Choice(forced)):
            assert torch.equal(layer(rows, weights), wanted[:rows]), label(forced)


@pytest.mark.gpu
def test_shuffling_mxfp8_tokens_changes_no_bit():
    """It reorders the terms within an MMA. They differ widely in size here, so that any effect on rounding shows."""
    x, w = (torch.randn(rows, 416, device="cuda") * 2 ** (3 * torch.randn(416, device="cuda")) for rows in (200, 320))
    a, b = (fusemm.quantize(values, "mxfp8") for values in (x, w))

    def product_with(forced):
        with forcing(Choice(forced)):
            return fusemm.gemm_amax_wrapper_sm100(a.data, b.data, a.scales, b.scales)[0]

    wanted = product_with(config.CONFIGS[0])
    assert wanted.dtype == torch.float32
    for forced in (SWAPPED[0], SWAPPED[-1]):
        assert torch.equal(product_with(forced), wanted), label(forced)


@pytest.mark.parametrize("packing", ["mxfp8", "mxfp4"])
@pytest.mark.parametrize("rows", [16, 128])
def test_extreme_scales_are_applied_exactly(where, packing, rows):
    weights = fusemm.quantize(torch.full((4, 32), 3.0, device=where), packing)
    element = 3.0 / 2.0 ** (int(weights.scales.view(torch.uint8)[0, 0, 0, 0, 0, 0]) - 127)
    weights.scales.view(torch.uint8)[:4, 0, 0, 0, 0, 0] = torch.tensor([0, 1, 240, 255], device=where)
    x = torch.zeros(2, 32, dtype=torch.bfloat16, device=where)
    x[:, 0] = 4
    with forcing(Choice(next(option for option in SWAPPED if option.tile_m == rows))):
        found = fusemm.linear(x, weights)[1].double().cpu()
    np.testing.assert_array_equal(found, [4 * element * 2.0 ** (code - 127) for code in (0, 1, 240)] + [np.nan])


@pytest.mark.parametrize("packing", FORMATS)
def test_few_tokens_read_quantised_weights_as_they_are(packing):
    lowering = Lowering([product(256, 1024, 4096, packing, experts=64)], H100)
    assert lowering.launches[-1].kernel.spec.b.scales and sum(lowering.scratch.values()) <= 64


def test_uneven_work_pays_for_a_counter_sooner():
    sizes = {"long": (65536, 64), "short": (512, 4), "even": (32768, 0), "even and longer": (131072, 0)}
    found = {name: Lowering([product(rows, 1024, 2048, experts=n)], H100) for name, (rows, n) in sizes.items()}
    launches = {name: len(lowering.launches) for name, lowering in found.items()}
    assert launches == {"long": 2, "short": 1, "even": 1, "even and longer": 2}
    assert found["long"].launches[1].args.order.counters in found["long"].launches[1].writes


def test_one_launch_clears_the_counters_of_several_products():
    _fill, *products = Lowering([product(65536, 1024, 2048, experts=64)] * 3, H100).launches
    assert len({(launch.args.order.counters, launch.args.order.counter) for launch in products}) == len(products) == 3


def test_the_search_follows_the_times_and_keeps_the_default_on_a_tie():
    choices = tuning.legal_choices(product(4096), H100)
    target = Choice(replace(choices[3].config, stages=4), Order(8, True))

    def distance(choice):
        tile = replace(choice.config, stages=4) != target.config
        return 10 + 4 * tile + 2 * (choice.order != target.order) + (choice.config.stages != 4)

    assert tuning.search(choices, lambda given, rounds: {x: distance(x) for x in given}) == target
    assert tuning.search(choices, lambda given, rounds: {x: 1 + 0.005 * (x == choices[0]) for x in given}) == choices[0]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(tuned, "_path", lambda gpu, step: tmp_path / tuned.key(gpu, step))
    yield tmp_path
    operation.forget_programs()


def test_what_was_tuned_serves_similar_sizes_on_that_gpu_and_damage_is_a_miss(folder):
    choice = Choice(replace(config.CONFIGS[2], stages=4), Order(4, True))
    tuned.record(GPU, product(4096), choice)
    assert tuned.lookup(GPU, product(4100)) == choice
    assert tuned.lookup(GPU, product(4096, depth=264)) == choice  # A weight gradient's tokens are its depth.
    launch = Lowering([product(4100)], H100, prefer=lambda step: tuned.lookup(GPU, step)).launches[-1]
    assert (launch.kernel.config, (launch.args.order.band, launch.args.order.dynamic)) == choice
    assert not any(
        tuned.lookup(GPU, step) for step in (product(8192), product(4096, 512), product(4096, packing="mxfp8"))
    )
    assert tuned.lookup(GPU._replace(name="NVIDIA H200"), product(4096)) is None
    (path,) = folder.iterdir()
    fields = json.loads(path.read_text())[0]
    for damaged in ("", "[1]", json.dumps([[100, *fields[1:]], [4, True]]), json.dumps([fields, [0, True]])):
        path.write_text(damaged)
        assert tuned.lookup(GPU, product(4096)) is None


def adapter(width, depth):
    return np.ones((16, depth), oracle.BF16), np.ones((width, 16), oracle.BF16)


@pytest.mark.parametrize(
    ("packing", "options", "count"),
    [
        (None, {"lora": adapter(128, 2048)}, 2),
        ("mxfp4", {"lora": adapter(128, 2048)}, 2),
        ("nvfp4", {"lora": adapter(128, 2048), "precision": "fp8"}, 2),
        (None, {"batch_invariant": False}, 1),
    ],
)
def test_tuning_times_the_products_that_a_call_launches(folder, packing, options, count):
    x, w = np.ones((300, 2048), oracle.BF16), np.ones((128, 2048), oracle.BF16)
    with operation.recording() as programs:
        fusemm.linear(x, fusemm.quantize(w, packing) if packing else w, **options)
    steps = tuning.products_of(programs[-1], H100)
    for step in steps:
        choice = tuning.legal_choices(step, H100)[-1]._replace(order=Order(6, True))
        tuned.record(GPU, step, choice)
        alone = tuning.lower(step, H100, choice)
        made_up = {view.buffer for view in views_of(step)}
        assert not made_up & set(alone.scratch)
        assert set(alone.launches[-1].buffers.values()) <= made_up | set(alone.scratch)
    lowering = Lowering(programs[-1].steps, H100, prefer=lambda step: tuned.lookup(GPU, step))
    bands = [launch.args.order.band for launch in lowering.launches if getattr(launch.args, "a", None)]
    assert bands == [6] * count and len(steps) == count
    assert "lora" not in options or max(lowering.scratch.values()) < w.nbytes


@pytest.mark.gpu
def test_tuning_keeps_the_results_and_is_not_repeated(folder, monkeypatch):
    monkeypatch.setenv("FUSEMM_MAINLOOP", device.targets.ARCHITECTURES[device.facts(0).arch].mainloops[0])
    x, w = (torch.randn(shape, device="cuda").bfloat16() for shape in ((600, 256), (3, 384, 256)))
    ends = torch.tensor([100, 100, 600], dtype=torch.int32, device="cuda")
    with fusemm.tuning():
        before = fusemm.linear(x, w, group_ends=ends)
    assert len([*folder.iterdir()]) == (device.facts(0).arch == "sm_90a")
    monkeypatch.setattr(tuning, "search", None)
    with fusemm.tuning():
        assert torch.equal(fusemm.linear(x, w, group_ends=ends), before)


@pytest.mark.gpu
def test_jax_clears_the_counter_for_every_pass_of_a_loop():
    loss, weights, batch = jax_moe("cuda")

    def gradients():
        step = jax.grad(lambda *arrays: loss(*arrays), (0, 1))
        mapped = jax.jit(jax.vmap(step, (None, 0, 0, 0)))(weights, *batch)
        looped = jax.jit(lambda batch: jax.lax.map(lambda xs: step(weights, *xs), batch))(batch)
        return jax.tree.map(lambda x: bits(np.asarray(x)), (mapped, looped))

    with (
        mock.patch.dict(os.environ, CUDNNFE_CLUSTER_OVERLAP_MARGIN="1000"),
        forcing(Choice(config.CONFIGS[0], Order(2, True))),
    ):
        claimed = gradients()
    np.testing.assert_equal(claimed, gradients())
