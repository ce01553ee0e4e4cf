"""The cache key of a user's kernel changes with all that shapes its code, and with nothing else."""

import functools
import os
import sys
import types
from contextvars import ContextVar
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from cutlass import Constexpr, Float32, cute
from processes import python

import fusemm
from fusemm.backends.cute import compiler
from fusemm.raw.fingerprint import fingerprint
from fusemm.runtime.targets import Target
from fusemm.tools.precompile import launches_of

HOPPER = Target("sm_90a", 132)


class Quiet:
    """Hides its state from `repr` and from `pickle`."""

    def __init__(self, gain):
        self.gain = gain

    def __repr__(self):
        return "Quiet"

    def __getstate__(self):
        return None

    def scaled(self, x):
        return self.gain * x


@dataclass(slots=True)
class Slotted:
    gain: float


def module(**attributes):
    made = types.ModuleType("settings")
    vars(made).update(attributes)
    return made


def with_attribute(holder, gain):
    holder.gain = gain
    return holder


def with_middle(array, gain):
    """`repr` shows only the ends of a long array."""
    array[len(array) // 2] = gain
    return array


def gain_of(holder):
    return holder.gain


def from_source(source, **names):
    """As in a notebook, where code has no file."""
    exec(source, names)
    return names["function"]


def reading(expression, held):
    return from_source(f"def function(name='ga' + 'in'.lower()): return {expression}", held=held, gain_of=gain_of)


FUNCTIONS = {
    "code": lambda gain: from_source(f"def function(): return {gain}"),
    "module": lambda gain: reading("held.gain", module(gain=gain)),
    "nested module": lambda gain: reading("held.inner.gain", module(inner=module(gain=gain))),
    "module passed on": lambda gain: reading("gain_of(held)", module(gain=gain)),
    "computed name": lambda gain: reading("getattr(held, 'ga' + 'IN'.lower())", module(gain=gain)),
    "class": lambda gain: reading("held.gain", type("Settings", (), {"gain": gain})),
    "base class": lambda gain: reading("held.gain", type("Child", (type("Base", (), {"gain": gain}),), {})),
    "property": lambda gain: reading("held.x", type("Settings", (), {"x": property(lambda self: gain)})()),
    "static method": lambda gain: reading("held.x()", type("Settings", (), {"x": staticmethod(lambda: gain)})),
    "instance": lambda gain: reading("held.gain", Quiet(gain)),
    "slots": lambda gain: reading("held.gain", Slotted(gain)),
    "namespace": lambda gain: reading("held.inner[0].gain", types.SimpleNamespace(inner=[Quiet(gain)])),
    "set": lambda gain: reading("held", frozenset([Quiet(gain), "other"])),
    "method": lambda gain: reading("held(1)", Quiet(gain).scaled),
    "partial": lambda gain: reading("held()", functools.partial(gain_of, Quiet(gain))),
    "cached function": lambda gain: reading("held()", functools.cache(lambda: gain)),
    "jit function": lambda gain: reading("held()", cute.jit(lambda: gain)),
    "wrapper": lambda gain: reading("held()", functools.wraps(gain_of)(lambda: gain)),
    "function attribute": lambda gain: reading("held.gain", with_attribute(lambda: None, gain)),
    "keyword default": lambda gain: lambda *, gain=gain: gain,
    "closure": lambda gain: lambda: gain,
    "context variable": lambda gain: reading("held.get()", ContextVar("gain", default=gain)),
    "long array": lambda gain: reading("held[2500]", with_middle(np.zeros(5000), gain)),
    "long tensor": lambda gain: reading("held[2500]", with_middle(torch.zeros(5000), gain)),
    "last digits": lambda gain: reading("held[0]", np.array([1 + gain * 1e-12])),
    "dsl number": lambda gain: reading("held", Float32(gain)),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_key_follows_what_the_function_reads(name):
    first, same, other = (fingerprint(FUNCTIONS[name](gain)) for gain in (2.0, 2.0, 3.0))
    assert first == same != other


def test_the_key_follows_imports_and_the_environment(monkeypatch):
    def imports():
        from settings import gain

        return gain

    keys = set()
    for gain in (2.0, 3.0):
        monkeypatch.setitem(sys.modules, "settings", module(gain=gain))
        monkeypatch.setenv("GAIN", str(gain))
        keys |= set(map(fingerprint, (imports, lambda: os.getenv("GAIN"), lambda: os.environ["GAIN"])))
    assert len(keys) == 6


def test_an_unread_attribute_does_not_count_and_an_opaque_one_always_misses():
    def key(expression):
        return fingerprint(reading(expression, module(gain=2.0, stream=(number for number in range(3)))))

    assert key("held.gain") == key("held.gain")
    assert key("next(held.stream)") != key("next(held.stream)")


SETTINGS = module()


def fill(at, y):
    y[at] = SETTINGS.gain


def test_a_changed_attribute_gives_another_binary():
    kernel = fusemm.kernel(fill, outputs=["y"], host=lambda y: None)

    def binary(gain, length):
        SETTINGS.gain = gain
        (launch,) = launches_of(lambda: kernel(np.zeros(length, np.float32), thread_count=length), HOPPER)
        return compiler.cached_object(launch, HOPPER.arch)

    assert binary(2.0, 4) != binary(3.0, 5)


def test_a_constant_that_changed_in_place_is_seen():
    def on_host(y, held, table):
        y[...] = held.gain * table[1]

    @fusemm.kernel(outputs=["y"], host=on_host)
    def scaled(at, y, held: Constexpr, table: Constexpr):
        y[at] = held.gain * table[1]

    y, held, table, signatures = np.zeros(4, np.float32), Quiet(2.0), [0.0, 1.0], set()
    for held.gain, table[1] in ((2.0, 1.0), (3.0, 1.0), (3.0, 5.0), (2.0, 1.0)):
        (launch,) = launches_of(lambda: scaled(y, held, table, thread_count=4), HOPPER)
        signatures.add(launch.signature)
        assert (y == held.gain * table[1]).all()
    assert len(signatures) == 3


ORDINARY = """
import dataclasses, enum, functools, logging, math, sys, typing
import cutlass, numpy as np
from cutlass import cute
import fusemm
from fusemm.backends.cute import compiler
from fusemm.runtime.targets import Target
from fusemm.tools.precompile import launches_of

class Mode(enum.Enum):
    UP = 1

class Tile(typing.NamedTuple):
    rows: int = 2

@dataclasses.dataclass(frozen=True)
class Config:
    tile: Tile = Tile()
    names: frozenset = frozenset("abcdef")

    @functools.cached_property
    def gain(self):
        return math.sqrt(self.tile.rows) * np.float32(2).item()

@cute.jit
def positive(x: cutlass.Float32):
    y = cutlass.Float32(0)
    if x > 0:
        y = cute.math.exp(x)
    return y

def times(gain, x):
    return gain * x

CONFIG, double, log = Config(), functools.partial(times, 2), logging.getLogger("kernels")
CONFIG.gain

@fusemm.kernel(outputs=["y"], host=lambda *arguments: None)
@cute.jit
def ordinary(at, y: cute.Tensor, mode: cutlass.Constexpr[Mode], function: cutlass.Constexpr):
    log.debug("tracing")
    y[at] = double(function(y[at])) * CONFIG.gain + mode.value + cute.arch.lane_idx()

def launches(length):
    y = np.zeros((length, 1), np.float32)
    calls = lambda: (ordinary(y, Mode.UP, positive, thread_count=length), fusemm.pushpull.pull(y, y))
    return launches_of(calls, Target("sm_90a", 132))

if sys.argv[1] == "after compiling":
    compiler.build_object(launches(4)[0], "sm_90a")
print([launch.signature for launch in launches(5)])
"""


def test_ordinary_kernels_have_the_same_key_in_every_process(tmp_path):
    script = tmp_path / "kernels.py"
    script.write_text(ORDINARY)
    first = python(script, "at once", PYTHONHASHSEED="1").splitlines()[-1]
    second = python(script, "after compiling", PYTHONHASHSEED="2").splitlines()[-1]
    assert first.count("fingerprint=") == 2 and first == second
