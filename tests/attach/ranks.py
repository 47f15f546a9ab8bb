"""One of two gloo ranks: `python ranks.py RANK FOLDER`. It saves what the tests then compare."""

import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel
from toys import C, D, K, blobs, convnet, images, mlp, state, train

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


def places(count=12):
    """Images from as many places, each with an offset of its own."""
    torch.manual_seed(1)
    return [(x + 0.4 * torch.randn(D, 1, 1), y) for x, y in (images(1) for _ in range(count))]


def trained():
    torch.manual_seed(2)
    return train(convnet(), [images() for _ in range(20)])


def online(batches):
    """A head beside fixed logits, whose base evidence learns at each update."""
    torch.manual_seed(3)
    head, layer = GMMNIGHead(D, C, 1, hosted=True), torch.nn.Linear(D, C).requires_grad_(False)
    for x, labels in batches:
        head.update(x, labels, host_logits=layer(x))
    return head


def fitted(model, batches):
    uq = gmm_nig.wrap(model)
    summary = uq.fit(batches, progress=False)
    return state(uq.head), {"text": str(summary), "scans": summary.scans, "places": summary.places}


def norms(rank):
    """Each rank's batch norm has its own statistics until DDP's next call."""
    model = torch.nn.Sequential(torch.nn.BatchNorm1d(D), mlp())
    parallel, (x, _) = DistributedDataParallel(model), blobs(seed=rank)
    parallel(x).sum().backward()
    uq = gmm_nig.wrap(parallel)
    uq.fit([blobs()], progress=False)
    parallel.eval()(blobs(seed=2)[0])
    return uq.last().probs


def sharded(rank, width):
    """The predictions after training under DDP and under FSDP, and FSDP's refusal to calibrate."""
    mesh, states = init_device_mesh("cpu", (2,)), []
    for kind in "ddp", "fsdp":
        torch.manual_seed(4)
        net = model = mlp(width)
        uq = gmm_nig.replace_classifier(model)
        if kind == "ddp":
            net = DistributedDataParallel(model)
        else:
            fsdp.fully_shard(model[0], mesh=mesh), fsdp.fully_shard(model, mesh=mesh)
        batches = [blobs(seed=2 * step + rank) for step in range(3)]
        train(net, batches, lambda _, labels, uq=uq: uq.loss(labels))
        states.append(uq.predict(batches[0][0]).probs)
    try:
        uq.calibrate(batches)
    except RuntimeError as error:
        return states, str(error)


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
    results["update"] = state(head.mixture)
    results["online"] = state(online(shard(rank, step) for step in range(4)))
    summary = uq.calibrate([blobs() for _ in range(3 * rank)], progress=False)
    results["calibrate"], results["calibrated scans"] = state(model), summary.scans
    # No rank has labels, and then only rank 1 has.
    results["calibrated"] = []
    for x, labels in shard(0, 2), shard(rank, 2):
        model(x), uq.update(labels)
        results["calibrated"].append(uq.head.status.updates < 0)

    batches = [blobs(seed=seed) for seed in range(5)]
    results["fit, one rank empty"] = state(GMMNIGHead(D, C, K).fit(batches if rank == 0 else []))
    for name, split in ("places", 4), ("places, one rank empty", 0):
        mine = places()[split:] if rank else places()[:split]
        results[name] = fitted(DistributedDataParallel(trained()), mine)
    results["norms"] = norms(rank)

    if hasattr(fsdp, "fully_shard"):
        results["sharded"] = [sharded(rank, width) for width in (16, 80)]

    built = DistributedDataParallel(mlp())
    if rank == 0:
        results["unsynced"] = state(GMMNIGHead(D, C, K, sync=False).fit(batches))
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
