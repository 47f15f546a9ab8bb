"""The main job on real scans: the example's table, held to what the docs report."""

import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture(scope="module")
def table(real_data):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(EXAMPLES)
        compare = runpy.run_path(EXAMPLES / "pretrained_squeezeseg.py")["compare"]
    return {name: row for name, (row, _) in compare(real_data, real_data / "squeezeseg").items()}


def test_wrap_improves_clean_scans(table):
    assert table["wrap"]["mIoU"] > table["softmax"]["mIoU"] + 4.5
    assert table["wrap"]["NLL"] < 1.05 * table["temperature + class bias"]["NLL"]


def test_wrap_doubts_snow_and_far_features(table):
    assert table["wrap"]["snow ACE"] < 0.6 * table["softmax"]["snow ACE"]
    assert table["wrap"]["novelty"] > 91
    assert table["wrap"]["conf. ×30"] < 2 / 19


def test_the_bare_head_has_a_lower_nll_than_the_model_and_the_published_rule(table):
    assert table["bare GMMNIGHead"]["NLL"] < table["softmax"]["NLL"]
    assert table["bare GMMNIGHead"]["NLL"] < table["as_published"]["NLL"]
