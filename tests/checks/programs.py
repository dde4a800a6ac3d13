"""Running a program from its source, with and without the edit that a finding offers."""

import contextlib
import itertools
import re
import runpy
import warnings

import torch

import workbench

HEAD = """\
import torch
import torch.nn.functional as F
from torch import nn
torch.manual_seed(0)
"""
_ERRORS = (RuntimeError, ValueError, TypeError, AttributeError, IndexError)


def choice(source, number):
    """The program that has this part of each `<<bug|repair>>`, or else its last part."""
    return re.sub(r"<<(.*?)>>", lambda m: m[1].split("|")[: number + 1][-1], source, flags=re.S)


def applied(source, rewrite):
    lines, start = source.split("\n"), rewrite.place.line - 1
    end = start + rewrite.before.count("\n") + 1
    assert "\n".join(lines[start:end]) == rewrite.before
    return "\n".join([*lines[:start], rewrite.after, *lines[end:]])


def saving_copies():
    """Under this, a program computes what it says, whatever it writes to later."""
    return torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone)


class Runner:
    """Each run has a file of its own, so that none is read from a cache."""

    def __init__(self, folder):
        self._paths = (folder / f"program{number}.py" for number in itertools.count())

    def run(self, source):
        path = next(self._paths)
        path.write_text(source, encoding="utf-8")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return runpy.run_path(str(path))

    def result(self, source):
        return self.run(source)["result"]

    def findings(self, source, level="full", **options):
        with contextlib.suppress(*_ERRORS), workbench.trace(level, **options) as trace:
            self.run(source)
        return trace.findings
