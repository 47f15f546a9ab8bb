"""What the head adds to SqueezeSeg in onnxruntime, and how well the graph agrees with torch.

    python benchmarks/export.py DATA

Each graph is exported from a narrow strip, and then run on a whole scan of another place. Times
are the least CPU time of interleaved runs on one thread.
"""

import argparse
import tempfile
import time
from pathlib import Path

import onnxruntime
import real
import torch

import gmm_nig

LAYOUTS = {"windows": {}, "voxels and mask": {"coords": real.coords, "mask": real.mask}}


def opened(path: Path, x: torch.Tensor):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return lambda: session.run(None, {session.get_inputs()[0].name: x.numpy()})


def seconds(run) -> float:
    start = time.process_time()
    run()
    return time.process_time() - start


def main(data: Path, repeats: int, folder: Path) -> None:
    model, frames = real.squeezeseg.load(data / "squeezeseg"), real.kitti(data)
    loader, x = [(f.input[None], f.labels[None]) for f in frames[:-3:4]], frames[-1].input[None]
    torch.onnx.export(model, (x,), folder / "bare.onnx", opset_version=17, dynamo=False)
    runs, agreement = {"bare model": opened(folder / "bare.onnx", x)}, {"bare model": "| | |"}
    for title, keys in LAYOUTS.items():
        uq = gmm_nig.wrap(model, ignore_index=0, **keys)
        uq.fit(loader, progress=False)
        shortlist = uq.head.readout.shortlist
        for classes in (shortlist,) if keys else (shortlist, uq.head.num_classes):
            uq.head.status.set(shortlist=classes)
            uq.head.eval()  # which reads the status
            row = f"{title}, {classes} classes scored"
            uq.export_onnx(folder / "wrapped.onnx", loader[0][0][..., 1024:1088], dynamic=(3,))
            runs[row] = opened(folder / "wrapped.onnx", x)
            got, out = gmm_nig.Prediction(*map(torch.from_numpy, runs[row]())), uq.predict(x)
            error = (got.probs - out.probs).abs().amax(1).flatten()
            other = int((got.labels != out.labels).sum())
            agreement[row] = f"{other} | {error.quantile(0.999):.0e} | {error.max():.0e} |"
        uq.remove()
    times = torch.tensor([list(map(seconds, runs.values())) for _ in range(repeats)]).amin(0)
    print("| SqueezeSeg | ms | × bare | Other labels | Probability error, 99.9% | Largest |")
    print("|---" * 6 + "|")
    for row, spent in zip(runs, times, strict=True):
        print(f"| {row} | {1000 * spent:.0f} | {spent / times[0]:.2f} | {agreement[row]}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        main(arguments.data, arguments.repeats, Path(scratch))
