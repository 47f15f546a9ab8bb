import laspy
import numpy as np
import pytest
import torch
import trimesh

from gmm_nig import Prediction, entropy
from gmm_nig.lidar import read_points, write_prediction
from gmm_nig.prediction import ClassesLast

KINDS = "npz", "ply", "las", "laz"
SCORES = "confidence", "entropy", "novelty"


def predicted(*shape):
    probs = (3 * torch.randn(shape)).softmax(1)
    confidence, labels = probs.max(1)
    return Prediction(labels, probs, confidence, entropy(probs), torch.randn(labels.shape))


def opened(path):
    """Coordinates, and each field by its name in a prediction."""
    if path.suffix == ".npz":
        return (fields := dict(np.load(path)))["points"][:, :3], fields
    if path.suffix == ".ply":
        data = trimesh.load(path, process=False).metadata["_ply_raw"]["vertex"]["data"]
        fields = {name.removeprefix("scalar_"): data[name] for name in data.dtype.names}
    else:
        las = laspy.read(path)
        fields = {
            name: np.array(las[name]) for name in (*las.point_format.dimension_names, *"xyz")
        }
    return np.stack([fields[axis] for axis in "xyz"], 1), fields | {"labels": fields["label"]}


@pytest.mark.parametrize("kind", KINDS)
def test_map_coordinates_and_many_classes_survive(kind, tmp_path):
    points, out = 50 * np.random.default_rng(0).normal(size=(200, 3)), predicted(200, 400)
    points += [5e5, 4.2e6, 300]
    out.novelty[0] = torch.inf
    write_prediction(path := tmp_path / f"a.{kind}", points, out)
    xyz, fields = opened(path)
    np.testing.assert_allclose(xyz, points, rtol=0, atol=1e-4)
    for name in "labels", *SCORES:
        assert np.array_equal(fields[name], getattr(out, name))


@pytest.mark.parametrize("kind", KINDS)
def test_every_field_that_is_present_is_written(kind, tmp_path):
    out, points = predicted(2, 5, 3, 4)._replace(trust=torch.rand(2, 3, 4)), torch.rand(2, 4, 3, 4)
    write_prediction(path := tmp_path / f"a.{kind}", points, out, classes="abcde")
    xyz, got = opened(path)
    np.testing.assert_allclose(xyz[13], points[1, :3, 0, 1], atol=1e-4)
    assert np.array_equal(got["trust"], out.trust.flatten())
    assert "drift" not in got
    if kind == "npz":
        assert np.array_equal(got["probs"][13], out.probs[1, :, 0, 1])
        assert got["classes"].tolist() == list("abcde")


@pytest.mark.parametrize("kind", KINDS[1:])
def test_a_written_cloud_reads_back_with_its_invalid_points(kind, tmp_path):
    points, out = torch.rand(50, 4), predicted(50, 2)
    points[3, :3], out.labels[3] = torch.nan, -100
    write_prediction(path := tmp_path / f"a.{kind}", points, out, colours=["#ff0000", "#0000ff"])
    torch.testing.assert_close(read_points(path), points, atol=1e-4, rtol=0, equal_nan=True)
    fields = opened(path)[1]
    assert fields["labels"][3] == -100
    assert np.array_equal(fields["blue"] == 0, out.labels == 0)


@pytest.mark.parametrize("kind", KINDS)
def test_no_points(kind, tmp_path):
    write_prediction(path := tmp_path / f"a.{kind}", torch.empty(0, 4), predicted(0, 3))
    assert path.stat().st_size


def test_mistakes_write_nothing(tmp_path):
    with pytest.raises(ValueError, match=r"shape \(9, 3\).*got \(8, 3\)"):
        write_prediction(tmp_path / "a.ply", torch.rand(8, 3), predicted(9, 2))
    with pytest.raises(ValueError, match=r"ends in \.npz"):
        write_prediction(tmp_path / "a.obj", torch.rand(9, 3), predicted(9, 2))
    with pytest.raises(ValueError, match=r"#rrggbb.*'red'"):
        write_prediction(tmp_path / "a.ply", torch.rand(9, 3), predicted(9, 2), colours=["red"])
    assert not list(tmp_path.iterdir())


def test_a_batch_of_tokens_is_written_point_by_point(tmp_path):
    out, points = predicted(2, 3, 3), torch.rand(2, 3, 3)
    tokens = ClassesLast._make(out._replace(probs=out.probs.mT))
    write_prediction(tmp_path / "a.npz", points, tokens)
    xyz, fields = opened(tmp_path / "a.npz")
    assert np.array_equal(xyz, points.view(6, 3))
    assert np.array_equal(fields["probs"], out.flat().probs)
