"""`python -m fusemm verify`: that it passes a correct GPU and fails a wrong one, and the choice that follows."""

import os
import sys
from functools import partial

import numpy as np
import pytest
from processes import python
from stand_in_gpu import stand_in_gpu

import fusemm
from fusemm import __main__ as command_line
from fusemm.__main__ import describe
from fusemm.runtime import device, verification
from fusemm.runtime.targets import Target
from fusemm.tools import comparison, examples, verify
from fusemm.tools.bounds import bounds_of, disagreement, disagreements
from fusemm.tools.examples import EXAMPLES, on_host
from fusemm.tools.guarded import GUARD_BYTES
from fusemm.tools.precompile import launches_of

B200, H100 = device.Facts("NVIDIA B200", (10, 0), 148), device.Facts("NVIDIA H100", (9, 0), 132)
WRONG_NUMBERS = """if True:
    import sys
    from fusemm.tools.comparison import EXAMPLES, compare, on_host
    found, wanted = (EXAMPLES[sys.argv[1]](on_host) for _ in range(2))
    found["wgrad_tensor"][3, -1] *= 2
    sys.exit(compare(found, wanted))
"""
CHILDREN = {
    "import time; time.sleep(60)": "no answer in 1 s",
    "import os; os.abort()": "exit status -6",
    WRONG_NUMBERS: "wrong numbers in wgrad_tensor",
}


@pytest.fixture(autouse=True)
def no_verdicts_yet(tmp_path, monkeypatch):
    monkeypatch.delenv(verification.SETTING, raising=False)
    monkeypatch.setattr(verification, "_folder", lambda: tmp_path)


def verify_with(monkeypatch, child, gpu, mainloop, timeout=60):
    monkeypatch.setattr(verify, "CHILD", (sys.executable, "-c", child))
    monkeypatch.setattr(verify, "EXAMPLES", ["grouped_gemm_wgrad"])
    return verify.verify(gpu, 0, mainloop, 1, timeout)


def test_blackwell_is_off_until_it_passes_on_that_model_and_version(monkeypatch):
    assert verification.mainloop(B200) == "portable" and "blackwell: unverified" in describe(B200)
    assert verify_with(monkeypatch, "import os; assert os.environ['FUSEMM_MAINLOOP'] == 'blackwell'", B200, "blackwell")
    assert verification.mainloop(B200) == "blackwell"
    assert verification.mainloop(B200._replace(name="NVIDIA GB200")) == "portable"
    monkeypatch.setattr(verification, "__version__", "99")
    assert verification.mainloop(B200) == "portable"


@pytest.mark.parametrize("child", list(CHILDREN), ids=["hangs", "crashes", "wrong numbers"])
def test_a_failing_child_leaves_the_path_off(monkeypatch, capsys, child):
    verification.record(B200, "blackwell", True)
    assert not verify_with(monkeypatch, child, B200, "blackwell", 1 if "sleep" in child else 120)
    assert CHILDREN[child] in capsys.readouterr().out and verification.mainloop(B200) == "portable"


def test_the_choice_of_mainloop(monkeypatch, tmp_path):
    assert verification.mainloop(H100) == "hopper"
    verification.record(H100, "hopper", False)
    assert verification.mainloop(H100) == "portable"
    verification.record(H100, "portable", False)
    with pytest.raises(RuntimeError, match="Every mainloop failed"):
        verification.mainloop(H100)
    for path in tmp_path.iterdir():
        path.write_text("{")
    assert verification.mainloop(H100) == "hopper"
    monkeypatch.setenv(verification.SETTING, "portable")
    assert verification.mainloop(H100) == "portable"
    monkeypatch.setenv(verification.SETTING, "blackwell")
    with pytest.raises(ValueError, match="FUSEMM_MAINLOOP must be hopper or portable"):
        verification.mainloop(H100)


def test_the_examples_cover_every_fusion_and_leave_nothing_unwritten():
    wrappers = {name.removesuffix("_wrapper_sm100") for name in dir(fusemm) if name.endswith("_wrapper_sm100")}
    assert wrappers <= {label.partition(":")[0] for label in examples.EXAMPLES}
    for label, example in EXAMPLES.items():
        if "@" in label:  # The same call at other sizes.
            continue
        results = example(on_host)
        assert comparison.compare(results, bounds_of(example)) == 0, label
        assert all(np.any(x) for x in results.values() if x is not None), label


@pytest.mark.parametrize("label", [label for label in EXAMPLES if label.endswith("@wide")])
def test_wide_examples_give_each_block_of_a_b200_several_tiles(label):
    (launch,) = launches_of(partial(EXAMPLES[label], on_host), Target("sm_100a", B200.sm_count, "blackwell"))
    tile, sizes = launch.kernel.footprint, vars(launch.args.problem) | {"blocks": launch.args.blocks}
    rows = sizes["rows"] // sizes["groups"] if label.startswith("grouped_gemm_glu") else sizes["rows"]
    tiles = sizes["groups"] * -(-rows // tile.rows) * -(-sizes["columns"] // tile.columns)
    assert "Blackwell" in repr(launch.kernel) and tiles * tile.blocks > 2 * sizes["blocks"]


def test_the_usual_examples_reach_the_blackwell_mainloop_with_several_tiles_for_one_cluster():
    """Were their arrays smaller, some would fall back on the portable mainloop, as products that gather do."""
    for label in examples.CALLS.keys() - {"moe", "moe:int4"}:
        launches = launches_of(partial(EXAMPLES[label], on_host), Target("sm_100a", B200.sm_count, "blackwell"))
        products = [launch for launch in launches if "Gemm" in repr(launch.kernel)]
        assert products and all("Blackwell" in repr(launch.kernel) for launch in products), label
        assert all(launch.sizes["blocks"] >= 2 * launch.kernel.footprint.blocks for launch in products), label


def test_tiny_examples_allocate_far_less_than_128_kib(monkeypatch):
    with stand_in_gpu(monkeypatch) as gpu:
        for label in EXAMPLES:
            if label.endswith("@tiny"):
                gpu.adapter.run(EXAMPLES[label])
    assert len(gpu.sizes) > 200 and max(gpu.sizes) <= 32 * 1024 + 2 * GUARD_BYTES


def test_the_bounds_are_tight():
    """Most 16-bit and narrow results have one allowed value, and float32 ones keep four digits."""
    for label in ("grouped_gemm_dswiglu:mxfp8", "grouped_gemm_glu_hadamard_quant:nvfp4", "gemm_swiglu:bfloat16"):
        for name, bounds in bounds_of(EXAMPLES[label]).items():
            if bounds.low.dtype != np.float32:
                assert np.mean(bounds.decode(bounds.low) != bounds.decode(bounds.high)) < 0.1, (label, name)
    product = bounds_of(EXAMPLES["gemm_amax:mxfp8"])["c_tensor"]
    assert np.linalg.norm(product.high - product.low) < 1e-4 * np.linalg.norm(product.high)


def truncated(values, largest, bits):
    """Towards zero, to that many bits below the leading one of `largest`."""
    unit = np.exp2(np.floor(np.log2(np.maximum(largest, 1e-30))) - bits)
    return np.trunc(values / unit) * unit


def tensor_core_product(a, b, depth, bits):
    """Each MMA aligns `depth` terms and the running sum to the largest of them, and truncates them all."""
    total = np.zeros((len(a), len(b)))
    for first in range(0, a.shape[1], depth):
        terms = np.dstack([total, a[:, None, first : first + depth] * b[None, :, first : first + depth]])
        total = truncated(terms, abs(terms).max(-1, keepdims=True), bits).sum(-1)
        total = truncated(total, abs(total), min(bits, 23))
    return total


def hopper_fp8_product(a, b):
    stages = range(0, a.shape[1], 128)
    return sum(tensor_core_product(a[:, k : k + 128], b[:, k : k + 128], depth=32, bits=13) for k in stages)


def tf32_product(a, b):
    return tensor_core_product(truncated(a, abs(a), 10), truncated(b, abs(b), 10), depth=8, bits=24)


@pytest.mark.parametrize("sizes", ["", "@deep"])
@pytest.mark.parametrize(
    ("inputs", "product"),
    [
        ("float16", partial(tensor_core_product, depth=8, bits=24)),
        ("float8_e4m3fn", hopper_fp8_product),
        ("float32", tf32_product),
    ],
)
def test_a_model_of_tensor_cores_needs_at_most_half_of_the_allowed_error(inputs, product, sizes):
    placed = []
    EXAMPLES[f"gemm_swiglu:{inputs}{sizes}"](lambda array: placed.append(array) or array)
    a, b = (operand[..., 0].astype(np.float64) for operand in placed)
    rows = 8 if sizes else 64
    found = product(a[:rows], b)
    bounds = bounds_of(EXAMPLES[f"gemm_swiglu:{inputs}{sizes}"], allowance=0.5)["ab12_tensor"]
    assert (bounds.low[:rows, :, 0] <= found).all() and (found <= bounds.high[:rows, :, 0]).all()


def with_first_input(change):
    """A faulty GPU, which multiplies other tokens than it was given."""

    def run(example):
        placed = []

        def place(array):
            if not placed:
                array = array.copy("K")
                change(array)
            placed.append(array)
            return on_host(array)

        return example(place)

    return run


@with_first_input
def drops_a_stage_in_one_tile(tokens):
    tokens[:128, -64:] = 0


@with_first_input
def keeps_the_last_tiles_accumulator(tokens):
    tokens[128:256] += tokens[:128]


def stores_one_wrong_tile(example):
    results = example(on_host)
    first = next(iter(results.values()))
    first[16:32, :32] = first[:16, :32]
    return results


@pytest.mark.parametrize(
    ("label", "faulty"),
    [
        ("gemm_swiglu:float8_e4m3fn@deep", drops_a_stage_in_one_tile),
        ("grouped_gemm_dswiglu:mxfp8", drops_a_stage_in_one_tile),
        ("mlp@deep", drops_a_stage_in_one_tile),
        ("gemm_swiglu:float32", keeps_the_last_tiles_accumulator),
        ("gemm_proj_rope_mxfp8", keeps_the_last_tiles_accumulator),
        ("grouped_gemm_swiglu:mxfp8", stores_one_wrong_tile),
        ("moe", stores_one_wrong_tile),
    ],
)
def test_a_planted_fault_fails(capsys, label, faulty):
    assert comparison.check(EXAMPLES[label], partial(faulty, EXAMPLES[label])) == 1
    assert "times its bound" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["c_tensor", "d_tensor", "sfd_tensor"])
def test_one_element_a_step_off_fails(name):
    """These are bf16, packed FP4 and E4M3."""
    example = EXAMPLES["grouped_gemm_glu_hadamard_quant:nvfp4@tiny"]
    found, bounds = example(on_host), bounds_of(example)
    codes = [array.view(f"uint{8 * array.itemsize}") for array in (found[name], bounds[name].low, bounds[name].high)]
    codes[0][tuple(np.argwhere(codes[1] == codes[2])[0])] ^= 1
    assert [*disagreements(found, bounds)] == [name]
    assert disagreement(found[name], bounds[name]).startswith("1 of ")


def test_a_last_bit_that_changes_on_one_cluster_fails(capsys):
    example, runs = EXAMPLES["gemm_amax:mxfp8@tiny"], []

    def run():
        results = example(on_host)
        runs.append(os.environ[comparison.IDLE_CLUSTERS])
        if len(runs) == 5:
            results["c_tensor"].view(np.uint32)[3, 3] ^= 1
        return results

    assert comparison.check(example, run) == 1 and runs[0] == "0" and int(runs[-1]) > B200.sm_count
    assert "c_tensor does not repeat: 1 of 8192 elements changed in run 2 on one cluster" in capsys.readouterr().out


def test_margins_say_how_much_of_the_allowed_error_is_used(capsys):
    example = EXAMPLES["gemm_amax:mxfp8@tiny"]
    for allowance, status, says in ((0.2, 0, "within 1/4 of"), (3, 1, "within 4 times"), (100, 1, "beyond 64 times")):
        found = {name: bounds.high for name, bounds in bounds_of(example, allowance).items()}
        assert comparison.check(example, found.copy, margins=True) == status
        assert says in capsys.readouterr().out


def test_guarded_arrays_pass_a_correct_run_and_show_a_stray_write(monkeypatch):
    example = EXAMPLES["discrete_grouped_gemm_swiglu:mxfp8@tiny"]
    with stand_in_gpu(monkeypatch) as gpu:
        assert comparison.check(example, partial(gpu.adapter.run, example)) == 0
        with pytest.raises(MemoryError, match=r"outside arrays of shapes \[\(3, 5\)\]"):
            gpu.adapter.run(lambda place: gpu.write_byte(place(np.zeros((3, 5), np.uint8)).address + 15) or {})


def test_an_old_driver_is_named_with_the_version_needed(monkeypatch, capsys):
    major, _ = device.needed_cuda()
    monkeypatch.setattr(device, "driver_version", lambda: (major, 0))
    device.check_driver()
    monkeypatch.setattr(device, "driver_version", lambda: (major - 1, 8))
    complaint = f"supports CUDA {major - 1}.8, but the installed .* needs CUDA {major}.0 or newer"
    with pytest.raises(RuntimeError, match=complaint) as raised:
        device.facts.__wrapped__(0)
    monkeypatch.setattr(sys, "argv", ["fusemm", "info"])
    assert command_line.main() == 0 and str(raised.value) in capsys.readouterr().out


@pytest.mark.gpu
def test_a_real_child_agrees():
    python("-m", "fusemm.tools.comparison", "grouped_gemm_dglu:bfloat16", "0")
