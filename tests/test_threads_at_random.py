"""One thread trains while another works on the same model, with as many switches as can be had.

A race can crash, so each run is a process of its own. test_threads.py pins down the known ones.
"""

import contextlib
import itertools
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from support import Loop
from torch import nn

import workbench
from workbench.common import faults

kept = {}


def by_an_optimizer(loop):
    kept["loss"] = loop.loss()
    loop.optimizer.zero_grad()
    kept["loss"].backward()
    loop.optimizer.step()


def by_hand(loop):
    loop.loss().backward()
    with torch.no_grad():
        for weight in loop.model.parameters():
            weight -= 0.01 * weight.grad
            weight.grad = None


def with_graphs_in_the_gradients(loop):
    for _ in range(2):
        loop.loss().backward(create_graph=True)
    loop.model.zero_grad()


def in_place(loop):
    kept["result"] = result = loop.model(loop.x)
    result[1:].add_(1)
    result.sum().backward()
    result.detach_()
    loop.model.zero_grad()


def evaluate(loop, trace):
    with torch.no_grad():
        return loop.model(loop.x)


def train_a_student(loop, trace):
    student = Loop(nn.Linear(4, 2))
    student.y = evaluate(loop, trace)
    student.run(2)


def fail(loop, trace):
    with contextlib.suppress(RuntimeError), workbench.trace():
        evaluate(loop, trace).t().view(-1)


def search_the_heap(loop, trace):
    trace._tracing.memory_snapshot()


def run_together(train, beside, recording, level):
    loop, is_over = Loop(), threading.Event()

    def keep_training():
        with workbench.trace(level) if recording == "own" else contextlib.nullcontext():
            while not is_over.is_set():
                train(loop)

    with ThreadPoolExecutor(1) as pool:
        task = None if recording == "shared" else pool.submit(keep_training)
        with workbench.trace(level) as trace:
            task, end = task or pool.submit(keep_training), time.monotonic() + 0.5
            try:
                while time.monotonic() < end:
                    beside(loop, trace)
            finally:
                is_over.set()
                task.result()


@pytest.mark.slow
@pytest.mark.parametrize("compiled", ["1", "0"])
def test_nothing_crashes_raises_or_is_ignored(compiled):
    own = {"WORKBENCH_COMPILED": compiled, "PYTHONPATH": str(Path(__file__).parent)}
    command = [sys.executable, "-X", "faulthandler", __file__]
    done = subprocess.run(
        command, env=os.environ | own, capture_output=True, text=True, timeout=900
    )
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr


if __name__ == "__main__":
    sys.setswitchinterval(1e-5)
    for case in itertools.product(
        (by_an_optimizer, by_hand, with_graphs_in_the_gradients, in_place),
        (evaluate, train_a_student, fail, search_the_heap),
        ("shared", "own", "none"),
        ("light", "full"),
    ):
        run_together(*case)
    assert faults.first_fault is None
