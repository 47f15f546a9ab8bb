"""The paper's tables and the ablations that it lacks, as changes to one recipe."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from gmm_nig.lidar.config import Config, check_choice
from gmm_nig.lidar.datasets import Scan
from gmm_nig.lidar.evaluation import Result, evaluate
from gmm_nig.lidar.fingerprints import fingerprint
from gmm_nig.lidar.methods import METHODS
from gmm_nig.lidar.methods.published import Published
from gmm_nig.lidar.progress import announce
from gmm_nig.lidar.runs import Workspace
from gmm_nig.lidar.segmenter import Segmenter
from gmm_nig.support.files import replacing

__all__ = ["TABLES", "compare", "notes"]

Row = dict[str, Any]  # the fields of the recipe that a row changes
_ENOUGH_GROUPS = 6  # held out; with fewer, the fit keeps only a part of its gain


def _ours(**options: Any) -> Row:
    return {"method": "gmm-nig", "options": options}


def _scaled(rows: dict[str, Row]) -> dict[str, Row]:
    return {f"{title} + bias": row | {"scaling": "bias"} for title, row in rows.items()}


def _named(*names: str) -> dict[str, Row]:
    return {METHODS[name].title: {"method": name} for name in names}


_OTHERS = _named(
    "mc-dropout", "ensemble", "evidential", "ddu", "gmmseg", "gmm-nig-published", "gmm-niw"
)
_PAPER: dict[str, Row] = _named("gmm-nig-published") | {
    "GMM-NIW, R = 8": {"method": "gmm-niw"},
    "GMM-NIW, R = 12": {"method": "gmm-niw", "options": {"rank": 12}},
}
_DEFAULT = {"Default": _ours()}

TABLES: dict[str, dict[str, Row]] = {
    "methods": _named("softmax", "temperature", "temperature-bias")
    | _OTHERS
    | _named("gmm-nig", "wrap"),
    # Every method with the held-out scans that ours is calibrated on.
    "calibrated": _named("temperature-bias") | _scaled(_OTHERS) | _named("gmm-nig"),
    "components": {
        "1": _ours(components=1),
        "3 (default)": _ours(),
        "5": _ours(components=5),
        "10": _ours(components=10),
    },
    "covariance": _PAPER | _scaled(_PAPER),
    "prior": _DEFAULT | {f"Strength {s}": _ours(prior_strength=s) for s in (0.25, 25)},
    "focal": _DEFAULT | {"Cross-entropy for focal": _ours() | {"focal_gamma": 0.0}},
    "additions": _DEFAULT
    | {
        "No whitening": _ours(whiten=False),
        "No discount of evidence": _ours(saturation=None, scan_correlation=0),
        "No neighbourhoods": _ours(neighbourhoods=False),
        "No generative loss": _ours(generative_weight=0),
        "No linear term": _ours(host_logits=False),
        "No doubt": _ours(doubt=False),
        "No calibration scans": _ours() | {"scaling": "none"},
    },
}


def compare(
    names: Sequence[str],
    base: Config,
    workspace: Workspace,
    scans: Sequence[Scan],
    seeds: int,
    refine: bool = False,
) -> dict[str, dict[str, list[Result]]]:
    """Each table's rows, with a result for every seed; empty in all but the first process."""
    for name in names:
        check_choice("table", name, TABLES)
    if used := set(scans) & {*workspace.training, *workspace.calibration}:
        raise ValueError(
            f"{len(used)} of the scans to score are also used for training or calibration; "
            "keep --training, --calibration and --split apart"
        )
    for scan in scans:
        scan.check_labels()
    plan = {
        (name, title): [replace(base, seed=base.seed + n, **changes) for n in range(seeds)]
        for name in names
        for title, changes in TABLES[name].items()
    }
    if not workspace.train(config for configs in plan.values() for config in configs):
        return {}

    scored = fingerprint(scans)

    def score(config: Config) -> Result:
        path = workspace.folder / "results" / f"{workspace.key(config, scored, refine)}.json"
        if not path.exists():
            result = _score(workspace.finish(config), scans, refine)
            with replacing(path) as file:
                file.write(json.dumps(result).encode())
        return json.loads(path.read_bytes())

    results: dict[str, dict[str, list[Result]]] = {name: {} for name in names}
    for number, ((name, title), configs) in enumerate(plan.items(), 1):
        announce(f"Row {number} of {len(plan)}: {title}")
        results[name][title] = [score(config) for config in configs]
    return results


def notes(workspace: Workspace) -> str:
    """What a reader needs to know beside the tables."""
    text = "AURC, AUROC and AUPR rank errors by entropy, as the paper does."
    if 0 < (count := len({scan.group for scan in workspace.calibration})) < _ENOUGH_GROUPS:
        text += (
            f" The held-out scans come from only {count} sequence{'s' * (count > 1)}. GMM-NIG "
            "departs from a model's softmax only as far as several places confirm a gain, so "
            f"their rows may be alike; name {_ENOUGH_GROUPS} or more with --calibration."
        )
    return text


def _score(segmenter: Segmenter, scans: Sequence[Scan], refine: bool) -> Result:
    from gmm_nig.metrics import Reliability  # takes seconds, which other commands can spare

    classes = len(segmenter.config.benchmark.categories)
    metric = Reliability(classes, 0, rank="entropy", sync=False).to(segmenter.device)
    result = evaluate(segmenter, scans, refine=refine, by_range=False, metric=metric)
    scores = metric.compute()
    for key in "aurc", "auroc", "aupr":
        result[key] = None if scores[key].isnan() else float(scores[key])
    result["risk"] = {key: v.tolist() for key, v in metric.risk_coverage()._asdict().items()}
    if isinstance(segmenter.method, Published):
        result["gflops"] = segmenter.method.flops() / 1e9
    return result
