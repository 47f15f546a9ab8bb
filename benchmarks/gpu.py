"""The head on a card, with no data: a table to paste into a report.

    make gpu

A point network is fitted and trained on simulated batches in Pointcept's form. With no card it
runs on the tests' simulated device, which checks where tensors are, but no kernel and no speed.
"""

import copy
import sys
import traceback
from contextlib import nullcontext
from importlib.metadata import version
from pathlib import Path

import speed_peers
import torch
import torch.nn.functional as F
from common import DEVICE, once, peak_megabytes, print_table, processor, timed
from torch import nn

import gmm_nig
from gmm_nig.kernels import backends

CARD = DEVICE == "cuda"
POINTS, CLASSES = 120_000 if CARD else 4_000, 16


class Segmentor(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(nn.Linear(8, 64), nn.BatchNorm1d(64), nn.GELU())
        self.seg_head = nn.Linear(64, CLASSES)

    def forward(self, batch):
        return {"seg_logits": self.seg_head(self.backbone(batch["feat"]))}


def batch(seed, device="cpu"):
    """Two scans, in which each class fills some cubes of 4 m."""
    means, draw = (
        torch.randn(CLASSES, 8, generator=torch.Generator().manual_seed(0)),
        torch.Generator().manual_seed(seed + 1),
    )
    coord = torch.rand(POINTS, 3, generator=draw) * torch.tensor([1, 1, 0]) * POINTS**0.5 / 8
    labels = (coord // 4).long() @ torch.tensor([3, 5, 0]) % CLASSES
    feat = means[labels] + torch.randn(POINTS, 8, generator=draw)
    given = {
        "coord": coord,
        "feat": feat,
        "segment": labels,
        "offset": torch.tensor([POINTS // 3, POINTS]),
    }
    return {key: value.to(device) for key, value in given.items()}


def losses(out, logits, labels):
    ours, own = (
        F.nll_loss(out.probs.log(), labels).item(),
        F.cross_entropy(logits.float(), labels).item(),
    )
    assert ours < own, f"an NLL of {ours:.3f}, against the softmax's {own:.3f}"
    return f"NLL {ours:.3f}; the softmax's {own:.3f}"


def checks(device):
    """Each check's name, and a function that raises or says what it found."""
    model, plain, test = Segmentor().to(device), Segmentor().to(device).eval(), batch(99, device)
    own, uq = gmm_nig.replace_classifier(model), gmm_nig.wrap(plain)
    half = torch.autocast("cuda", torch.float16) if CARD else nullcontext()

    def train():
        optimiser, scaler = (
            torch.optim.AdamW(model.parameters(), 0.02),
            torch.amp.GradScaler(enabled=CARD),
        )
        for given in (batch(step, device) for step in range(40)):
            with half:
                model(given)
                loss = own.loss(given["segment"])
            optimiser.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimiser)
            scaler.update()
        plain.load_state_dict(model.state_dict(), strict=False)
        return losses(own.predict(test), plain(test)["seg_logits"], test["segment"])

    def fit():
        with half:
            uq.fit([batch(seed) for seed in range(50, 56)], progress=False)
            return losses(uq.predict(test), plain(test)["seg_logits"], test["segment"])

    def agree():
        features, logits, layout = uq._observe(test)
        where = {"coords": layout.coords.cpu(), "scans": layout.scans.cpu()}
        exact = (
            copy.deepcopy(uq.head)
            .cpu()
            .predict(features.cpu().double(), logits.cpu().double(), **where)
        )
        error = (uq.last().probs.cpu() - exact.probs).abs().amax(1).quantile(0.999).item()
        assert error < 1e-3, error
        return f"99.9% of points within {error:.0e}"

    def kernels():
        chosen = backends.chosen[test["feat"].device].__name__
        assert chosen.endswith("gpu"), f"{chosen} runs in their place"
        return f"Triton {version('triton')}, {len(backends.proven)} configurations"

    def graph():
        x = plain.backbone(test["feat"]).detach()
        given = {"features": x, "host_logits": plain.seg_head(x).detach(), "coords": test["coord"]}
        expected = uq.head.predict(**given)
        with torch.cuda.graph(captured := torch.cuda.CUDAGraph()):
            out = uq.head.predict(**given)
        captured.replay()
        torch.testing.assert_close(out.probs, expected.probs, atol=1e-4, rtol=0)
        return "replays"

    @torch.no_grad()
    def speed():
        calls = {
            "ours": lambda: uq.predict(test),
            "bare": lambda: speed_peers.finish(plain(test)["seg_logits"]),
        }
        ms, memory = timed(calls, 2), map(peak_megabytes, calls.values())
        return "{:.2f} / {:.2f} ms; {:.0f} / {:.0f} MB".format(*ms.values(), *memory)

    found = {"Training": train, "`fit`": fit, "Against float64 on the CPU": agree}
    if CARD:
        found |= {"Kernels": kernels, "CUDA graph": graph, "`predict` / the bare model": speed}
    return found


def main():
    sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
    from second_device import REMOTE, SecondDevice

    torch.manual_seed(0)
    rows = {}
    with nullcontext() if CARD else SecondDevice():
        for name, check in checks(DEVICE if CARD else REMOTE).items():
            row = rows[name] = {}
            try:
                spent = once(lambda row=row, check=check: row.update(Result=check()))
                row["Seconds"] = f"{spent / 1e3:.1f}"
            except Exception as error:
                traceback.print_exc()
                row["Result"] = f"FAILED: {type(error).__name__}: {str(error).splitlines()[:1]}"
    where = processor() if CARD else "NO CARD: a simulated device"
    print_table(f"{where}, torch {torch.__version__}, {POINTS:,} points", rows)
    speed_peers.compare()
    sys.exit(any("Seconds" not in row for row in rows.values()))


if __name__ == "__main__":
    main()
