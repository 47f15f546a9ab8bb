"""How much each constant of the readout matters, on the folds and simulated shifts of evidence.py.

    python benchmarks/constants.py DATA

A cell is the change in NLL, in %, on clean scans / on average under the simulated shifts.
"""

import argparse
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import mean
from unittest.mock import patch

import evidence_cases as cases
import evidence_methods as methods
import torch
from evidence import MODELS, held_out, print_table

from gmm_nig.fitting import rehearsal, trust, weights
from gmm_nig.readout import neighbourhoods, terms
from gmm_nig.readout import trust as fade


def scales(factor):
    voxels = tuple((size * factor, offset) for size, offset in neighbourhoods.VOXELS)
    windows = tuple(int(size * factor) // 2 * 2 + 1 for size in neighbourhoods.WINDOWS)
    return [(neighbourhoods, "VOXELS", voxels), (neighbourhoods, "WINDOWS", windows)]


def times(module, name):
    return lambda factor: [(module, name, getattr(module, name) * factor)]


# What to set for a given factor, and the factor by which to go down and up.
CONSTANTS = {
    "Voxels and windows": (scales, 3),
    "Floor under p̄": (times(terms, "SMOOTHING"), 100),
    "Ridge on the classes": (times(weights, "_CLASS_RIDGE"), 30),
    "Ridge on R": (times(weights, "_CORRECTION_RIDGE"), 30),
    "Cap on a point's loss": (times(weights, "_MISLABELLED"), 100),
    "Gate's margin": (times(trust, "_GATE_MARGIN"), 10),
    "Gate's slope": (times(fade, "GATE_SLOPE"), 10),
    "Cap on k": (times(fade, "MOST_CONFLICT"), 10),
    "Ridge on θ": (times(trust, "_RIDGE"), 30),
    "Rehearsal's strength": (times(rehearsal, "_STRONGEST"), 3),
}


@contextmanager
def changed(settings):
    """Each constant takes its value in its home, and wherever it was imported."""
    modules = [module for name, module in sys.modules.items() if name.startswith("gmm_nig.")]
    with ExitStack() as stack:
        for home, name, value in settings:
            old = getattr(home, name)
            for module in modules:
                if vars(module).get(name) is old:
                    stack.enter_context(patch.object(module, name, value))
        yield


def losses(case):
    """The NLL on clean frames, and then under each shift."""
    return [each.compute(case)["nll"] for each in held_out(case, methods.ours).values()]


def column(case):
    usual = losses(case)
    for title, (settings, factor) in CONSTANTS.items():
        for sign, by in ("÷", 1 / factor), ("×", factor):
            with changed(settings(by)):
                clean, *shifted = (
                    100 * (a / b - 1) for a, b in zip(losses(case), usual, strict=True)
                )
            yield f"{title} {sign} {factor}", f"{clean:+.1f} / {mean(shifted):+.1f}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="holds the data sets and the models' weights")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    args = parser.parse_args()
    torch.set_grad_enabled(False)
    torch.set_flush_denormal(True)
    for model in args.models:
        case = cases.case(model, args.data)
        print_table(case.name, {row: {"NLL, %": cell} for row, cell in column(case)})
