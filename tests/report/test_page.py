import math
import re
import sys

import numpy as np
import pytest
import torch
from matplotlib.colors import to_rgb

from gmm_nig.report import page
from gmm_nig.report.collector import Answer, Collector, Outcome
from gmm_nig.report.pictures import legend, paint
from gmm_nig.report.tables import markdown_table
from gmm_nig.report.views import from_above
from gmm_nig.support.collectives import Ranks

NAME = "<img src=x onerror=a()> $\\oops$ {{ 7 }} 道"


def made(names=("road", NAME, "car"), scans=2, labelled=True, sharpness=3.0):
    collector = Collector(["Softmax", "Ours"], names, -100, Ranks.of(False, torch.device("cpu")))
    for index in range(scans):
        probs = (sharpness * torch.randn(600, len(names))).softmax(1)
        answers = [
            (title, Answer(probs, probs.argmax(1), probs.amax(1))) for title in collector.titles
        ]
        truth = probs.multinomial(1)[:, 0] if labelled else None
        where = index, torch.arange(600).view(20, 30), torch.rand(3, 20, 30), torch.randn(600, 3)
        collector.add(
            Outcome(f"<b>{index}", answers, torch.arange(600) > 9, truth, index, 1, False, *where)
        )
    return collector.report()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("labelled", [True, False])
def test_the_page_is_self_contained_and_names_stay_text(tmp_path, labelled):
    made(labelled=labelled).save(str(tmp_path / "new/report.html"))
    text = (tmp_path / "new/report.html").read_text("utf-8")
    assert "&lt;img src=x onerror=a()&gt; $\\oops$ {{ 7 }} 道" in text
    assert "<b>0" not in text
    # Two scans, as an image with its input and from above, and the curves.
    pictures = 2 * (6 + 5) + 2 if labelled else 2 * (4 + 3) + 1
    assert text.count("<img") == text.count('<img src="data:image/png') == pictures
    assert not re.search(r"<script|<link|url\(|>nan", text)
    assert ("Confusion" in text, "most doubtful" in text) == (labelled, not labelled)


def test_many_classes_and_scans_stay_few_on_the_page():
    report = made([f"c{c}" for c in range(200)], scans=40)
    report.scans *= 125
    text = page.render(report)
    assert "These 20 of the 200 classes" in text
    assert text.count("<h3>") == 3
    assert len(text) < 1_500_000


def test_a_doubtful_scan_is_not_one_dark_colour():
    (view, _) = made([f"c{c}" for c in range(20)], sharpness=0.7).worst[0].views
    shades = paint(view, {}, 20)["Ours: confidence"][1:]
    assert view.shades["Ours: confidence"][1:].median() < 0.2
    assert len(np.unique(shades.reshape(-1, 3), axis=0)) > 30
    assert shades.max(-1).min() > 80


def test_errors_are_red_and_nothing_else_is():
    (view, _) = made().worst[0].views
    red = (paint(view, {}, 3)["Errors"] == (0xD7, 0x19, 0x1C)).all(-1)
    assert np.array_equal(red, view.truth != view.labels)
    assert red.any()


def test_no_class_is_red_and_no_two_are_alike():
    report = made([f"c{c}" for c in range(20)], scans=3)
    colours = legend([view for shown in report.worst for view in shown.views], 20)
    rgb = 255 * np.array([to_rgb(colour) for colour in colours.values()])
    apart = np.linalg.norm(rgb[:, None] - np.vstack([rgb, [0xD7, 0x19, 0x1C]]), axis=2)
    assert len(rgb) >= 12 and np.sort(apart, 1)[:, 1].min() > 40


def test_from_above_shows_the_highest_point_wherever_the_scan_lies():
    corners = torch.tensor([[0.0, 0, 0], [9, 0, 0], [9, 9, 0], [9, 9, 2], [0, 9, 0]]).repeat(20, 1)
    coords = torch.cat([corners, torch.tensor([[math.nan, 0, 0], [9, 9, 5]])]) + 5000
    index, metres = from_above(coords, torch.arange(102) < 101)
    assert (index[index >= 0] % 5).tolist() == [3, 1, 4, 0]
    assert metres == pytest.approx(9.9)


def test_a_failure_keeps_the_old_page(tmp_path, monkeypatch):
    report, path = made(), tmp_path / "report.html"
    path.write_text("old")
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match=r"matplotlib.*\[report\]"):
        report.save(path)
    assert "head expected" in str(report)
    assert path.read_text() == "old"


def test_table_gives_mean_and_spread():
    rows = {"a": [{"ace": 0.01, "auroc": None}, {"ace": 0.03, "auroc": 0.5}]}
    assert markdown_table(rows).splitlines()[-1] == "| a | 2.00 ± 1.41 |     - |"
