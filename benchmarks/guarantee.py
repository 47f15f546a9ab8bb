"""How often the guarantees fail, over many simulated calibrations, and what real scans allow.

    python benchmarks/guarantee.py [../shared/data ../shared/data/squeezeseg]

Calibrations are drawn from a fixed population of scans, so the true risk of each is known exactly.
"""

import sys

import torch
from cached import pixels, print_table, replay, wrapped

from gmm_nig import Abstention, GMMNIGHead, LabelSets
from gmm_nig.abstention import candidates, certify, shares
from gmm_nig.lidar.datasets import find_scans

RISK, PROBABILITY, DRAWS = 0.05, 0.95, 1000
FREQUENCIES = torch.tensor([60.0, 25, 10, 4, 1])
MEANS = torch.randn(5, 8, generator=torch.Generator().manual_seed(0))


def places(count, spread=0.7, points=300):
    """Scans, (B, D, S), whose points all share an offset, as those of one place do."""
    labels = FREQUENCIES.multinomial(count * points, True).view(count, -1)
    x = MEANS[labels] + torch.randn(count, points, 8) + spread * torch.randn(count, 1, 8)
    return x.mT, labels


def calibrations(accepted, wrong, scans):
    """A row of the table. A refusal accepts nothing, and so violates nothing."""
    risk, coverage = wrong.mean(0) / accepted.mean(0), accepted.mean(0)
    chosen, naive = [], []
    for draw in torch.randint(len(wrong), (DRAWS, scans)):
        naive += (wrong[draw] - RISK * accepted[draw]).sum(0).le(0).nonzero()[-1].tolist()
        try:
            chosen.append(certify(accepted[draw], wrong[draw], RISK, PROBABILITY))
        except ValueError:
            continue
    oracle = coverage[risk <= RISK].max()
    return {
        "violated %": 100 * (risk[chosen] > RISK).sum() / DRAWS,
        "refused %": 100 - 100 * len(chosen) / DRAWS,
        "accepted, % of oracle": 100 * coverage[chosen].sum() / DRAWS / oracle,
        "oracle accepts %": 100 * oracle,
        "empirical threshold violated %": 100 * (risk[naive] > RISK).float().mean(),
    }


def label_sets(head, scans=100, draws=200):
    x, labels = places(2000)
    out, member = head.predict(x), torch.nn.functional.one_hot(labels).mT.bool()

    def covered(inside):
        classes = ((inside & member).sum(2) / member.sum(2)).nanmean(0)
        return torch.cat([100 * classes, inside.sum(1).float().mean()[None]])

    rows = [covered(LabelSets(head).fit([places(scans)]).contain(out)) for _ in range(draws)]
    top = covered(out.probs == out.probs.amax(1, keepdim=True))
    names = [f"{share:.0f}% class" for share in FREQUENCIES] + ["set size"]
    rows = {"LabelSets, 90%": torch.stack(rows).mean(0), "the top label": top}
    return {name: dict(zip(names, row, strict=True)) for name, row in rows.items()}


def real(data, checkpoint):
    """The refusal on the real places, and real scans as the population of calibrations."""
    scans = find_scans(f"{data}/semantickitti")
    held = [scan for scan in scans if int(scan.group) >= 5]
    uq = wrapped([pixels(checkpoint, scan) for scan in scans if scan not in held])
    samples = [pixels(checkpoint, scan) for scan in held]
    place = {id(sample): int(scan.group) for sample, scan in zip(samples, held, strict=True)}
    for tool in Abstention, LabelSets:
        try:
            tool(uq).fit(samples, step=replay, groups=lambda sample: place[id(sample)])
        except ValueError as refusal:
            print(f"{tool.__name__}: {refusal}")
    return shares(uq, samples, candidates(RISK), replay)


if __name__ == "__main__":
    torch.manual_seed(0)
    head = GMMNIGHead(8, 5).fit(*places(200))
    usual, harder = (shares(head, [places(4000, s)], candidates(RISK)) for s in (0.7, 1.2))
    table = {f"simulated, {n} scans": calibrations(*usual, n) for n in (100, 200, 500)}
    table |= {f"overconfident head, {n} scans": calibrations(*harder, n) for n in (500, 2000)}
    if sys.argv[1:]:
        table["500 draws from 18 real scans"] = calibrations(*real(*sys.argv[1:]), 500)
    print_table(f"{DRAWS} calibrations at risk {RISK} and probability {PROBABILITY}", table)
    print_table("Coverage % of each class, over 200 calibrations on 100 scans", label_sets(head))
