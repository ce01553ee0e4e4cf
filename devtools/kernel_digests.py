"""The worker of `machine_code`: digests of the kernels of whichever fusemm is on the path, as JSON.

Digests are kept in the compile cache, so that a commit is worked through only once.
"""

import hashlib
import json
import re
import sys
import tempfile
from functools import partial
from pathlib import Path
from unittest import mock

from cutlass._mlir import ir
from cutlass._mlir.passmanager import PassManager
from elftools.elf.elffile import ELFFile

from fusemm.backends.cute import compiler
from fusemm.runtime import cache
from fusemm.tools.precompile import precompiled


class _Traced(BaseException):
    """Stops the compiler once it has the trace. The DSL would wrap an ordinary exception."""


def trace(launch, arch: str) -> str:
    """What the compiler is given, host code included, less the kernel's name and what is unused or repeated."""
    real_launch = compiler.kernels.launch

    def launch_and_stop(*arguments) -> None:
        real_launch(*arguments)
        module = ir.InsertionPoint.current.block.owner.operation
        while module.parent is not None:
            module = module.parent
        for child in module.regions[0].blocks[0].operations:
            if child.operation.name == "gpu.module":
                PassManager.parse("gpu.module(canonicalize,cse)").run(child.operation)
        raise _Traced(module.get_asm(assume_verified=True))

    try:
        with mock.patch.object(compiler.kernels, "launch", launch_and_stop):
            compiler.build_object(launch, arch)
    except _Traced as stop:
        return re.sub(r"\w*cutlass_(fusemm|entry)\w*", "kernel", str(stop))
    raise RuntimeError("the kernel was compiled without being traced")


def machine_code(launch, arch: str) -> bytes:
    """The instructions alone. The rest of a cubin holds names."""
    with tempfile.TemporaryDirectory() as folder:
        compiler.build_object(launch, arch, f"--keep-cubin --dump-dir {folder}")
        (cubin,) = Path(folder).glob("*.cubin")
        with cubin.open("rb") as file:
            (text,) = (section for section in ELFFile(file).iter_sections() if section.name.startswith(".text."))
            return text.data()


def _digest(make, launch, arch: str) -> str:
    def build() -> bytes:
        made = make(launch, arch)
        return hashlib.sha256(made.encode() if isinstance(made, str) else made).digest()

    return cache.fetch(f"{make.__name__} of {launch.signature!r} for {arch}", build).hex()


def answer(arch: str, only: list[str] | None, compile: list[str] | None = None) -> dict:
    if compile == []:
        return {}
    launches = precompiled(arch, only)
    digest = partial(_digest, arch=arch)
    if compile:
        return {name: digest(machine_code, launches[name]) for name in compile}
    return {name: {"trace": digest(trace, x), "sizes": [*x.sizes.values()]} for name, x in launches.items()}


if __name__ == "__main__":
    print(json.dumps(answer(**json.loads(sys.argv[1]))))
