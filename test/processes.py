import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent


def run(*command, fails=False, cwd=ROOT, **environment):
    """Returns all that the command printed."""
    done = subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env=os.environ | environment,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        check=False,
    )
    assert bool(done.returncode) == fails, done.stdout[-4000:]
    return done.stdout


def python(*arguments, **options):
    return run(sys.executable, *arguments, **options)


def torchrun(ranks, *arguments, **environment):
    """On this machine's loopback alone."""
    return python(
        "-m",
        "torch.distributed.run",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
        f"--nproc-per-node={ranks}",
        *arguments,
        GLOO_SOCKET_IFNAME="lo",
        NCCL_SOCKET_IFNAME="lo",
        **environment,
    )
