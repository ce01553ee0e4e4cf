"""What a GPU's runner passes to its kernels, with stand-ins for the compiled kernels and the stream."""

import cases
from libraries import library

from fusemm.backends.cute import compiler
from fusemm.backends.cute.lowering import Lowering
from fusemm.engine.runners import DeviceRunner
from fusemm.fusions.dense_swiglu import SWIGLU
from fusemm.runtime.targets import Target

STREAM = 7


def test_each_launch_gets_the_stream_then_addresses_sizes_and_scalars(monkeypatch):
    fusion, arrays = cases.dense("gemm_swiglu", "bf16", k=36, alpha=0.5)  # Rows of 72 bytes are copied to scratch.
    arguments, _ = library("torch-cpu").arguments(fusion, arrays)
    given = arguments["c_tensor"] = SWIGLU(arguments)["c_tensor"]
    program, placement = SWIGLU.program(arguments)
    calls = []
    monkeypatch.setattr(compiler, "lower_for_device", lambda *_: Lowering(program.steps, Target("sm_90a", 132)))
    monkeypatch.setattr(compiler, "function", lambda launch, arch: lambda *passed: calls.append((launch, passed)))
    monkeypatch.setattr(type(placement.adapter), "ready_stream", lambda self, device: lambda: STREAM)

    runner = DeviceRunner(program, placement.adapter, placement.device, 0)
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
    assert len(set(addresses.values())) == len(addresses) and 0.25 in calls[-1][1]
