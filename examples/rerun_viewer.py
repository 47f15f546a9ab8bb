"""Show a model's labels and entropy, scan by scan, in the rerun viewer.

    pip install rerun-sdk
    python examples/rerun_viewer.py RUN SCANS scans.rrd && rerun scans.rrd

RUN is the folder of `gmm-nig train`, or the demo's wrapped-model.pt. `log` takes the points and
the Prediction of any model.
"""

import argparse
import math

import rerun as rr
import rerun.blueprint as rrb
from matplotlib import colormaps

from gmm_nig.lidar.coverage import check_coverage
from gmm_nig.lidar.datasets import find_scans
from gmm_nig.lidar.segmenter import Segmenter


def log(points, out):
    real = points[:, :3].isfinite().all(1)
    xyz, labels = points[real, :3].numpy(), out.labels[real].numpy()
    doubt = out.entropy[real].numpy() / math.log(out.probs.shape[1])
    rr.log("scan/labels", rr.Points3D(xyz, class_ids=labels, show_labels=False))
    rr.log("scan/entropy", rr.Points3D(xyz, colors=colormaps["viridis"](doubt, bytes=True)))
    rr.log("confidence", rr.Scalars(out.confidence[real].mean().item()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in "run", "scans", "recording":
        parser.add_argument(name)
    parser.add_argument("--intensity-scale", type=float)
    arguments = parser.parse_args()
    segmenter = Segmenter.load(arguments.run)
    benchmark, scale = segmenter.config.benchmark, arguments.intensity_scale
    scans = find_scans(arguments.scans, benchmark=benchmark, intensity_scale=scale)
    print(check_coverage(scans, segmenter.config.sensor))

    rr.init("gmm-nig")
    # Side by side, since in one view the labels would hide the entropy.
    clouds = [rrb.Spatial3DView(origin=f"scan/{name}") for name in ("labels", "entropy")]
    curve = rrb.TimeSeriesView(origin="confidence")
    layout = rrb.Vertical(rrb.Horizontal(*clouds), curve, row_shares=[3, 1])
    rr.save(arguments.recording, default_blueprint=rrb.Blueprint(layout, collapse_panels=True))
    classes = [
        (label, category.name, tuple(bytes.fromhex(category.colour[1:])))
        for label, category in enumerate(benchmark.categories)
    ]
    rr.log("scan", rr.AnnotationContext(classes), static=True)
    for index, scan in enumerate(scans):
        rr.set_time("scan", sequence=index)
        points = scan.points()
        log(points, segmenter.predict(points))


if __name__ == "__main__":
    main()
