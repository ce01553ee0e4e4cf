"""What a GPU's runner passes to its kernels, with stand-ins for the compiled kernels and the stream."""

import weakref
from functools import partial

import cases
import torch
from libraries import library

from fusemm.backends.cute import compiler
from fusemm.backends.cute.lowering import Lowering
from fusemm.engine import runners
from fusemm.engine.runners import DeviceRunner
from fusemm.fusions.dense_swiglu import SWIGLU
from fusemm.layers.dense import MLP
from fusemm.layers.options import make_options
from fusemm.runtime.targets import Target

STREAM = 7


def runner_with(kernel, program, placement, monkeypatch):
    monkeypatch.setattr(compiler, "lower_for_device", lambda *_: Lowering(program.steps, Target("sm_90a", 132)))
    monkeypatch.setattr(compiler, "functions", lambda launches, *_: [partial(kernel, launch) for launch in launches])
    monkeypatch.setattr(type(placement.adapter), "ready_stream", lambda self, device: lambda: STREAM)
    return DeviceRunner(program, placement.adapter, placement.device, 0)


def test_each_launch_gets_the_stream_then_addresses_sizes_and_scalars(monkeypatch):
    fusion, arrays = cases.dense("gemm_swiglu", "bf16", k=36, alpha=0.5)  # Rows of 72 bytes are copied to scratch.
    arguments, _ = library("torch-cpu").arguments(fusion, arrays)
    given = arguments["c_tensor"] = SWIGLU(arguments)["c_tensor"]
    program, placement = SWIGLU.program(arguments)
    calls = []
    runner = runner_with(lambda launch, *passed: calls.append((launch, passed)), program, placement, monkeypatch)
    version = given._version
    outputs = runner(arguments | {"alpha": 0.25}, None)

    assert list(outputs) == program.outputs and outputs["c_tensor"] is given and given._version > version
    assert runner.lowering.scratch and [launch for launch, _ in calls] == runner.lowering.launches
    addresses = {name: (arguments | outputs)[name].data_ptr() for name in (*program.given, *program.outputs)}
    for launch, (stream, *numbers) in calls:
        for name, address in zip(launch.buffers.values(), numbers, strict=False):
            assert addresses.setdefault(name, address) == address
        scalars = [0.25 if value is None else value for value in launch.scalars.values()]
        assert stream == STREAM and numbers[len(launch.buffers) :] == [*launch.sizes.values(), *scalars]
        assert len(set(numbers[: len(launch.buffers)])) == len(set(launch.buffers.values()))
    assert 0.25 in calls[-1][1]


def test_a_buffer_lives_from_its_first_launch_to_its_last_and_an_unused_one_never(monkeypatch):
    shapes = {"x": (8, 64), "w_up": (64, 64), "w_down": (64, 32), "lora_up.A": (8, 64), "lora_up.B": (64, 8)}
    arguments = {name: torch.zeros(shape, dtype=torch.bfloat16) for name, shape in shapes.items()}
    arguments |= {"options": make_options("swiglu", "halves", False, 0), "save": False}
    program, placement = MLP.forward.program(arguments)
    monkeypatch.setattr(runners, "_FEW_BYTES", 0)
    made, alive = [], []

    def allocate():
        made.append(weakref.ref(array := torch.empty(1)))
        return array

    def count_alive(launch, *passed):
        alive.append(sum(array() is not None for array in made))

    monkeypatch.setattr(type(placement.adapter), "allocator", lambda *_: allocate)
    runner = runner_with(count_alive, program, placement, monkeypatch)
    outputs = runner(arguments, None)

    named = [set(launch.buffers.values()) - set(program.given) for launch in runner.lowering.launches]
    so_far = [set().union(*named[: index + 1]) for index in range(len(named))]
    from_now = [set().union(*named[index:]) for index in range(len(named))]
    assert alive == [len(before & after) for before, after in zip(so_far, from_now, strict=True)]
    assert max(alive) < len(made) == len(so_far[-1]) < len(program.allocations)
    assert [array() for array in made if array() is not None] == [outputs["y"]]
