"""One of two gloo ranks: `python ranks.py RANK FOLDER`. It saves what the tests then compare."""

import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from toys import C, D, K, blobs, convnet, images, mlp, state

import gmm_nig
from gmm_nig import GMMNIGHead


def shard(rank, step):
    """7 points of class 0 against 130 of the others; at step 2 all ignored, at step 3 none."""
    x, labels = blobs(1000, seed=step)
    mine = (labels > 0) == rank
    x, labels = x[mine][: 130 if rank else 7], labels[mine][: 130 if rank else 7]
    if rank == 0 and step >= 2:
        return (x, torch.full_like(labels, -100)) if step == 2 else (x[:0], labels[:0])
    return x, labels


def main(rank):
    results = {"training": []}
    torch.manual_seed(rank)
    model = mlp(80)
    uq = gmm_nig.replace_classifier(model)
    parallel = DistributedDataParallel(model, broadcast_buffers=False)
    optimiser, head = torch.optim.Adam(model.parameters()), GMMNIGHead(D, C, 1)
    for step in range(4):
        x, labels = shard(rank, step)
        optimiser.zero_grad(), parallel(x), uq.loss(labels).backward(), optimiser.step()
        head.update(x, labels)
        results["training"].append(state(model))
    results["update"] = state(head)
    uq.calibrate([blobs() for _ in range(3 * rank)], progress=False)
    results["calibrate"] = state(model)

    batches = [blobs(seed=seed) for seed in range(5)]
    results["fit, one rank empty"] = state(GMMNIGHead(D, C, K).fit(batches if rank == 0 else []))
    wrapping = gmm_nig.wrap(DistributedDataParallel(convnet()))
    summary = wrapping.fit([images() for _ in range(1 + 3 * rank)], progress=False)
    results["wrap"], results["summary"] = state(wrapping), str(summary)

    built = DistributedDataParallel(mlp())
    if rank == 0:
        results["alone"] = state(GMMNIGHead(D, C, K, sync=False).fit(batches))
        try:
            gmm_nig.replace_classifier(built)
        except ValueError as error:
            results["refusal"] = str(error)
    return results


if __name__ == "__main__":
    rank, folder = int(sys.argv[1]), Path(sys.argv[2])
    store = (folder / "store").as_uri()
    dist.init_process_group("gloo", store, timedelta(seconds=120), world_size=2, rank=rank)
    torch.save(main(rank), folder / f"{rank}.pt")
    dist.destroy_process_group()
