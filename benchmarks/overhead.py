"""Print what tracing costs in a long run, beside `detect_anomaly()` and a mode that does nothing.

Exits 1 if a figure misses its target.
"""

from __future__ import annotations

import argparse
import platform
import sys

import torch
from long_runs import UNTRACED, ratios_of

from workbench import compiled

ANOMALY, EMPTY, WAIT = "detect_anomaly", "empty mode", "one wait"
TARGETS = {
    "RNN": {"light": 1.6, "full": 5.0},
    "RNN-Function": {},
    "RNN-grad": {},
    "policy": {"light": 1.6, "full": 5.0},
    "PINN": {},
    "ResNet-18": {"light": 1.05, "full": ANOMALY},
    "GPT-2": {"light": 1.05, "full": ANOMALY},
    "GPT-2-FSDP": {},
    "ResNet-50": {"light": 1.05, "full": ANOMALY},
    "GPT-2-124M": {"light": 1.05, "full": ANOMALY},
}
TOO_LARGE_FOR_A_CPU = ("ResNet-50", "GPT-2-124M")
STEPS_OF_SMALL_OPS, STEPS_OF_A_MODEL = {"RNN": 2000, "policy": 600, "PINN": 4000}, 400
STEPS_OF_SMALL_OPS |= dict.fromkeys(("RNN-Function", "RNN-grad"), STEPS_OF_SMALL_OPS["RNN"])
PLACES = ("script", "kernel")


def traced(level: str) -> tuple[str, str]:
    cell = "%load_ext workbench" + "\n%workbench full" * (level == "full")
    return f"__import__('workbench').trace({level!r})", cell


def entered(manager: str) -> tuple[str, str]:
    return manager, f"way = {manager}; way.__enter__()"


WAYS = {
    EMPTY: entered("torch.overrides.BaseTorchFunctionMode()"),
    "light": traced("light"),
    "full": traced("full"),
    ANOMALY: entered("torch.autograd.detect_anomaly()"),
}
WAY_ON_A_GPU = entered(
    "__import__('importlib').import_module('torch.optim.optimizer')"
    ".register_optimizer_step_pre_hook(lambda *_: torch.cuda.synchronize())"
)
"""Only what reading the gradients before each step must cost: the host cannot run ahead."""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int)
    parser.add_argument("--only", choices=TARGETS, nargs="+")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--place", choices=PLACES, nargs="+", default=PLACES)
    options = parser.parse_args()

    print(f"torch {torch.__version__}, Python {platform.python_version()}, one CPU thread")
    if options.device == "cuda":
        print(f"The tensors are on an {torch.cuda.get_device_name()}.")
    print(f"The recorder is {compiled.status()}.")
    codes = WAYS | ({WAIT: WAY_ON_A_GPU} if options.device == "cuda" else {})
    print(" " * 22, *(f"{way:>14}" for way in (UNTRACED, *codes)))
    has_failed = False
    left_out = TOO_LARGE_FOR_A_CPU if options.device == "cpu" else ()
    for name in options.only or [each for each in TARGETS if each not in left_out]:
        steps = options.steps or STEPS_OF_SMALL_OPS.get(name, STEPS_OF_A_MODEL)
        # On a model no way is much slower, and a short run would be mostly its first steps.
        turns = 8 if name in STEPS_OF_SMALL_OPS else 2 if options.device == "cpu" else 4
        every = dict.fromkeys(codes, turns) | {"light": 1, EMPTY: 8, WAIT: 8}
        ways = {way: (code, every[way]) for way, code in codes.items()}
        for place in options.place:
            # Each way has a process of its own, and a GPU of 80 GB holds five of a large model.
            size = 3 if name in TOO_LARGE_FOR_A_CPU else len(ways)
            ratios, listed = {}, list(ways.items())
            for start in range(0, len(listed), size):
                together = dict(listed[start : start + size])
                ratios |= ratios_of(name, place, steps, together, options.device)
            row = [f"{name + ' in a ' + place:22} {ratios[UNTRACED] * 1000:11.1f} ms"]
            row += [f"{ratios[way]:14.2f}" for way in codes]
            for level, target in TARGETS[name].items():
                most = ratios[ANOMALY] if target == ANOMALY else target
                if round(ratios[level], 2) > most:
                    row.append(f" {level} misses {most:.2f}")
                    has_failed = True
            print(*row, flush=True)
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
