"""How much each constant of a fit matters, on the folds and simulated shifts of evidence.py.

    python benchmarks/constants.py DATA

A cell is the change in NLL, in %, on clean scans / on average under the simulated shifts.
"""

from statistics import mean
from unittest.mock import patch

import evidence_cases as cases
import evidence_methods as methods
from common import print_table
from evidence import held_out

from gmm_nig.fitting import evidence, places, rehearsal, sample, trust, weights

# Each constant's home and name, and a value on either side of its own.
CONSTANTS = {
    "Voxel size, in spacings": (sample, "VOXEL_RADII", 1.3, 12),
    "Shortlist's share of the labels": (evidence, "_SHORTLISTED", 0.5, 0.95),
    "Agreement among places": (weights, "AGREEMENT", 0.5, 0.95),
    "Prior places": (places, "_PRIOR_PLACES", 0.01, 2),
    "Ridge on the class biases": (weights, "_CLASS_RIDGE", 1e-5, 0.01),
    "Ridge on the correction": (weights, "_CORRECTION_RIDGE", 0.002, 1.5),
    "Gate's margin": (trust, "_GATE_MARGIN", 1, 15),
    "Fade's cost to a clean place": (trust, "TOLERATED", (0.005, 0.005), (0.1, 0.1)),
    "Fade's knee, as a quantile": (trust, "BELOW_KNEE", 0.5, 1.0),
    "Weight of a scan's own classes": (trust, "MIX_WEIGHT", 0, 3),
    "Strongest disturbance": (rehearsal, "_STRONGEST", 0.5, 4.5),
}


def losses(case):
    """The NLL on clean frames, and then under each shift."""
    return [result["nll"] for result in held_out(case, methods.ours).values()]


def constants(case, _):
    usual, rows = losses(case), {}
    for title, (home, name, *values) in CONSTANTS.items():
        for value in values:
            with patch.object(home, name, value):
                clean, *shifted = (
                    100 * (a / b - 1) for a, b in zip(losses(case), usual, strict=True)
                )
            rows[f"{title}: {getattr(home, name)} → {value}"] = {
                case.name: f"{clean:+.1f} / {mean(shifted):+.1f}"
            }
    print_table("Change in NLL, %", rows)


if __name__ == "__main__":
    cases.main(__doc__, {"constants": constants})
