import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

JOBS = Path(__file__).with_name("jobs")


@pytest.fixture(scope="session")
def launch():
    """Runs a job on two ranks, with gloo on loopback."""

    def run(folder, *words, launcher="torchrun"):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = str(probe.getsockname()[1])
        torchrun = ["-m", "torch.distributed.run", "--nproc-per-node", "2"]
        torchrun += ["--master-addr", "127.0.0.1", "--master-port", port]
        words = [str(JOBS / word) if word.endswith(".py") else word for word in words]
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        done = subprocess.run(
            [sys.executable, *(torchrun if launcher == "torchrun" else []), *words],
            cwd=folder,
            env=os.environ | {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"},
            capture_output=True,
            text=True,
            timeout=400,
        )
        assert "internal error" not in done.stderr, done.stderr
        return done

    return run
