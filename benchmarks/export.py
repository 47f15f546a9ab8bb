"""What the head adds to SqueezeSeg in onnxruntime, and how well the graph agrees with torch.

    python benchmarks/export.py DATA

Each graph is exported from a narrow strip, and then run on a whole scan of another place.
"""

import tempfile
from pathlib import Path

import onnxruntime
import real
import torch
from common import print_table, run_parts, timed

import gmm_nig

LAYOUTS = {"Voxels and mask": {"coords": real.coords, "mask": real.mask}, "Windows": {}}
OUTPUTS = {"labels and confidence": ["labels", "confidence"], "every output": None}


def opened(path: Path, x: torch.Tensor):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    names = [value.name for value in session.get_outputs()]
    feed = {session.get_inputs()[0].name: x.numpy()}
    return lambda: dict(zip(names, map(torch.from_numpy, session.run(None, feed)), strict=True))


def squeezeseg(data: Path) -> None:
    model, frames = real.squeezeseg.load(data / "squeezeseg"), real.kitti(data)
    loader, x = [(f.input[None], f.labels[None]) for f in frames[:-3:2]], frames[-1].input[None]
    with tempfile.TemporaryDirectory() as folder:
        torch.onnx.export(
            model, (x,), path := Path(folder, "m.onnx"), opset_version=17, dynamo=False
        )
        runs, errors = {"Bare model": opened(path, x)}, {}
        for layout, keys in LAYOUTS.items():
            uq = gmm_nig.wrap(model, ignore_index=0, **keys)
            uq.fit(loader, progress=False)
            for title, outputs in OUTPUTS.items():
                uq.export_onnx(path, loader[0][0][..., 1024:1088], outputs, dynamic=(3,))
                runs[row := f"{layout}, {title}"] = opened(path, x)
                got, out = runs[row](), uq.predict(x)
                error = (got["confidence"] - out.confidence).abs().flatten().quantile(0.999)
                errors[row] = {"Other labels": int((got["labels"] != out.labels).sum())}
                errors[row]["Error of confidence, 99.9%"] = f"{error:.0e}"
    ms = timed(runs, least=9)
    rows = {
        row: {"ms": f"{spent:.0f}", "÷ bare": f"{spent / ms['Bare model']:.2f}"}
        | errors.get(row, {})
        for row, spent in ms.items()
    }
    print_table(f"SqueezeSeg in onnxruntime {onnxruntime.__version__}", rows)


if __name__ == "__main__":
    run_parts(__doc__, [squeezeseg])
