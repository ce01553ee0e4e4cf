"""Quantised weights are decoded in the mainloop: at their stored size, and to the bits that a copy would give."""

from functools import partial

import numpy as np
import plain
import pytest
from libraries import bits, library
from made_up import MADE_UP
from oracle import BF16, F32
from test_architectures import B200, compiled_ptx, gemm_of
from test_limits import H100, L4, steps_of
from weights import NAMES, decode, placed, random_parts

import fusemm
from fusemm.backends.cute import mainloops
from fusemm.backends.cute.lowering import Lowering
from fusemm.backends.cute.spec import Choice
from fusemm.runtime.targets import HOPPER, PORTABLE
from fusemm.tools.forcing import forcing
from fusemm.tools.precompile import launches_of

every_mainloop = pytest.mark.parametrize("target", [L4, H100, B200], ids=lambda target: target.mainloop)
EXPERTS = 8


def moe_call(format_name, tokens, hidden, inner, pair=False, **options):
    def weight(rows, depth):
        return fusemm.QuantizedTensor.from_parts(format_name, **random_parts(format_name, (EXPERTS, rows, depth)))

    w_up = (weight(inner, hidden), weight(inner, hidden)) if pair else weight(2 * inner, hidden)
    ids = np.zeros((tokens, 2), np.int32)
    x = np.zeros((tokens, hidden), BF16)
    return partial(fusemm.moe, x, w_up, weight(hidden, inner), ids, ids.astype(F32), **options)


@every_mainloop
@pytest.mark.parametrize("format_name", NAMES)
@pytest.mark.parametrize(("inner", "pair"), [(256, False), (720, False), (720, True)])
def test_few_tokens_need_nothing_of_a_weights_size(target, format_name, inner, pair):
    lowering = Lowering(steps_of(moe_call(format_name, 8, 512, inner, pair)), target)
    assert sum(lowering.scratch.values()) < 512 * inner // 2  # One expert's smaller weight, in 4 bits.
    assert [gemm.config.decodes for gemm in map(gemm_of, lowering.launches) if gemm] == [True, True]


@pytest.mark.parametrize("target", [L4, H100], ids=lambda target: target.mainloop)
def test_rows_of_experts_held_elsewhere_do_not_choose_the_kernel(target):
    def tiles(tokens, **options):
        launches = Lowering(steps_of(moe_call("int4", tokens, 256, 256, **options)), target).launches
        return [gemm.config.tile_m for gemm in map(gemm_of, launches) if gemm]

    assert tiles(4096, total_experts=128 * EXPERTS) == tiles(32) != tiles(4096)


@pytest.mark.parametrize("total", [0, EXPERTS - 1, 8.5])
def test_a_wrong_total_of_experts_is_refused(total):
    with pytest.raises(ValueError, match="total_experts must be"):
        moe_call("int4", 1, 64, 64, total_experts=total)()


@every_mainloop
def test_a_made_up_format_compiles_for_each_mainloop(target, tmp_path):
    q = fusemm.quantize(np.ones((256, 512), BF16), MADE_UP.name)
    (launch,) = launches_of(partial(fusemm.linear, np.ones((8, 512), BF16), q), target)
    assert gemm_of(launch).spec.b.scales
    compiled_ptx(launch, target, tmp_path)


@pytest.mark.gpu
@pytest.mark.parametrize("mainloop", [HOPPER, PORTABLE])
@pytest.mark.parametrize(
    ("format_name", "depth", "dtype", "extras"),
    [
        *((name, 416, BF16, {}) for name in NAMES),
        ("mxfp4", 720, BF16, {}),
        ("nvfp4", 720, np.float16, {"tensor_scale": (3, 2)}),
        ("fp8_block", 720, np.float16, {"scale_dtype": BF16}),
        ("int4", 720, BF16, {"zero_points": True, "group_size": 128, "scale_dtype": np.float16}),
        ("int4", 512, np.float16, {"zero_points": True, "group_size": 64, "scale_dtype": np.float16}),
    ],
)
def test_decoding_gives_the_bits_of_a_copy(mainloop, format_name, depth, dtype, extras, monkeypatch):
    monkeypatch.setenv("FUSEMM_MAINLOOP", mainloop)
    lib, parts = library("torch-cuda"), random_parts(format_name, (3, 400, depth), **extras)
    q = fusemm.QuantizedTensor.from_parts(format_name, **placed(lib, parts))
    x = (np.random.default_rng(0).standard_normal((300, depth)) / 16).astype(dtype)
    ends = np.array([5, 5, 300], np.int32)

    def layer(config):
        with forcing(Choice(config)):
            return lib.numpy(fusemm.linear(lib.array(x), q, activation="swiglu", group_ends=lib.array(ends)))

    copied = layer(mainloops.CONFIGS[mainloop][0])
    wanted = plain.linear(np, x.astype(float), decode(format_name, **parts), activation="swiglu", group_ends=ends)
    plain.assert_close("y", copied, wanted, 1e-2)
    decoding = [config for config in mainloops.CONFIGS[mainloop] if config.decodes]
    for config in (decoding[0], decoding[-1]):
        np.testing.assert_array_equal(bits(layer(config)), bits(copied), config.name)
