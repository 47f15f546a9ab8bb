"""One of two gloo ranks: `python two_ranks.py RANK FOLDER`. It saves what the tests compare."""

import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from toys import D, blobs, fitted_head, images

import gmm_nig


def run(head, share):
    """`share` picks this process's part of a list."""
    loader = [images(40, (4, 16), seed=seed) for seed in (2, 3, 4, 5, 6)]
    results = {
        "guard": gmm_nig.Abstention(head).fit(share(loader), risk=0.1, groups="scan").state_dict(),
        "sets": gmm_nig.LabelSets(head).fit(share(loader), groups="scan").state_dict(),
        "sets, one rank empty": gmm_nig.LabelSets(head)
        .fit(share(loader[:1]), groups="scan")
        .state_dict(),
        "meter": gmm_nig.NoveltyMeter(head).fit(share(loader)).state_dict(),
        "meter, one rank empty": gmm_nig.NoveltyMeter(head).fit(share(loader[:1])).state_dict(),
    }
    try:
        gmm_nig.LabelSets(head).fit(share([[blobs(seed=1)], loader])[0], groups="scan")
    except ValueError as error:
        results["refusal"] = str(error)
    gmm_nig.adapt(head, share([(x + 1, labels) for x, labels in loader[:3]]))
    gmm_nig.add_class(head, share([(torch.eye(D) + 5, torch.ones(D, dtype=torch.bool))]))
    return results | {"head": dict(head.state_dict())}


if __name__ == "__main__":
    rank, folder = int(sys.argv[1]), Path(sys.argv[2])
    head, store = fitted_head(), (folder / "store").as_uri()
    dist.init_process_group("gloo", store, timedelta(seconds=200), world_size=2, rank=rank)
    torch.save(run(head, lambda items: items[rank::2]), folder / f"{rank}.pt")
    dist.destroy_process_group()
