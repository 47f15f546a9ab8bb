import os
from dataclasses import replace

import laspy
import numpy as np
import pytest
import torch
import trimesh
from laspy.vlrs.known import WktCoordinateSystemVlr
from laspy.vlrs.vlrlist import VLRList

from gmm_nig import Prediction, entropy
from gmm_nig.lidar import Cloud, read_cloud, read_points, write_prediction
from gmm_nig.prediction import ClassesLast

KINDS = "npz", "ply", "las", "laz"
SCORES = "confidence", "entropy", "novelty"
GEOTIFF_KEYS = np.array([1, 1, 0, 1, 3072, 0, 1, 2154], "<u2").tobytes()  # EPSG:2154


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


def tile(path, version="1.4", point_format=8, padding=b""):
    """A survey's file, with random bytes in every dimension."""
    header = laspy.LasHeader(version=version, point_format=point_format)
    header.scales, header.offsets = [0.01, 0.01, 0.001], [6e5, 6e6, 0]
    header.file_source_id, header.global_encoding.value = 17, 1
    header.add_extra_dims(
        [
            laspy.ExtraBytesParams("amplitude", "i2", "in dB", [1.0], [0.01], no_data=[-1]),
            laspy.ExtraBytesParams("normal", "3u2"),
        ]
    )
    crs = WktCoordinateSystemVlr('LOCAL_CS["site"]')
    if point_format < 6:
        crs = laspy.VLR("LASF_Projection", 34735, "", GEOTIFF_KEYS + padding)
    header.vlrs.extend([crs, laspy.VLR("surveyor", 7, "notes", b"flown in May")])
    points = laspy.ScaleAwarePointRecord.zeros(60, header=header)
    raw = points.array.view("u1")
    raw[:] = np.random.default_rng(0).integers(0, 256, len(raw))
    points.array["amplitude"] = np.arange(60) - 1
    las = laspy.LasData(header, points)
    if version == "1.4":
        las.evlrs = VLRList([laspy.VLR("surveyor", 8, "more notes", b"in the rain")])
    las.write(path)
    return path


def records(header):
    listed = *header.vlrs, *(header.evlrs or ())
    return {(r.user_id, r.record_id): r.record_data_bytes() for r in listed if r.record_id != 4}


def descriptions(las):
    (record,) = las.vlrs.get("ExtraBytesVlr")
    return {entry.format_name(): entry for entry in record.extra_bytes_structs}


@pytest.mark.parametrize("kind", ["las", "laz"])
@pytest.mark.parametrize(("version", "point_format"), [("1.4", 8), ("1.4", 6), ("1.2", 3)])
def test_a_las_source_loses_nothing(kind, version, point_format, tmp_path):
    source = laspy.read(tile(tmp_path / "in.las", version, point_format))
    cloud, out = read_cloud(tmp_path / "in.las"), predicted(60, 5)
    for _ in range(2):  # the first must leave the cloud as it was
        write_prediction(tmp_path / f"out.{kind}", cloud, out)
    las = laspy.read(tmp_path / f"out.{kind}")
    for name in source.points.array.dtype.names:
        assert las.points.array[name].tobytes() == source.points.array[name].tobytes(), name
    assert np.array_equal(las.xyz, source.xyz)
    assert np.array_equal(las.label, out.labels)
    assert records(las.header) == records(source.header)
    assert (las.header.version, las.header.file_source_id) == ("1.4", 17)
    assert las.header.global_encoding.value == (17 if point_format > 5 else 1)  # 16 means WKT
    amplitude = descriptions(las)["amplitude"]
    assert (amplitude.no_data, amplitude.description) == (-1, b"in dB")
    assert (amplitude.min, amplitude.max) == pytest.approx((1, 1.58))


@pytest.mark.parametrize("kind", ["las", "laz"])
def test_a_las_header_describes_its_points(kind, tmp_path):
    points, out = 9 * torch.rand(50, 3) + 400, predicted(50, 7)
    points[0], out.novelty[1] = torch.nan, torch.nan
    write_prediction(tmp_path / f"a.{kind}", points, out)
    las = laspy.read(tmp_path / f"a.{kind}")
    assert las.header.global_encoding.wkt
    assert set(las.return_number) == set(las.number_of_returns) == {1}
    assert las.header.number_of_points_by_return[0] == 50
    np.testing.assert_allclose([las.header.mins, las.header.maxs], points[1:].aminmax(dim=0), 1e-6)
    for name, entry in descriptions(las).items():
        assert (entry.min, entry.max) == (np.nanmin(las[name]), np.nanmax(las[name])), name


def test_dimensions_that_are_described_in_several_records_are_kept(tmp_path):
    las = laspy.read(tile(tmp_path / "in.las"))
    (record,) = las.vlrs.extract("ExtraBytesVlr")
    las.vlrs.extend(laspy.VLR("LASF_Spec", 4, "", bytes(e)) for e in record.extra_bytes_structs)
    las.write(tmp_path / "in.las")
    write_prediction(tmp_path / "out.las", read_cloud(tmp_path / "in.las"), predicted(60, 2))
    assert np.array_equal(laspy.read(tmp_path / "out.las").normal, las.normal)


def test_padding_does_not_become_a_key_of_the_coordinate_system(tmp_path):
    cloud = read_cloud(tile(tmp_path / "in.las", "1.2", 3, padding=bytes(8)))
    write_prediction(tmp_path / "out.las", cloud, predicted(60, 2))
    assert GEOTIFF_KEYS in (tmp_path / "out.las").read_bytes()


def test_edits_to_a_cloud_are_written(tmp_path):
    cloud = read_cloud(tile(tmp_path / "in.las"))
    fields = {name: values[:9] for name, values in cloud.fields.items()}
    fields |= {"classification": np.arange(9), "low": np.arange(9) < 4}
    with pytest.raises(ValueError, match=r"shape \(9, 3\).*got \(60, 3\)"):
        write_prediction(tmp_path / "a.las", cloud, predicted(9, 2))
    with pytest.raises(ValueError, match="9 values in each field"):
        write_prediction(
            tmp_path / "a.las", replace(cloud, coords=cloud.coords[:9]), predicted(9, 2)
        )
    part = replace(cloud, coords=cloud.coords[:9], fields=fields)
    write_prediction(tmp_path / "a.las", part, predicted(9, 2))
    written = read_cloud(tmp_path / "a.las")
    assert np.array_equal(written.coords, part.coords)
    np.testing.assert_equal({name: written.fields[name] for name in fields}, fields)


@pytest.mark.parametrize("kind", KINDS)
def test_another_formats_fields_are_kept(kind, tmp_path):
    fields = {
        "intensity": np.array([-3.5, 0, 12.25], "f4"),
        "GpsTime": np.array([1e9 + 0.125, 2, 3]),
        "classification": np.array([2, 6, 300]),
        "red": np.array([0, 9, 255], "u1"),
        "normal": np.arange(6.0).reshape(3, 2),
    }
    write_prediction(path := tmp_path / f"a.{kind}", Cloud(np.eye(3), fields), predicted(3, 2))
    if kind != "npz":
        fields["normal_0"], fields["normal_1"] = fields.pop("normal").T
    if kind in ("las", "laz"):
        fields["source_intensity"], fields["gps_time"] = map(fields.pop, ("intensity", "GpsTime"))
        fields["source_classification"] = fields.pop("classification")
        fields["red"] = [0, 9 * 257, 65535]
    got = opened(path)[1]
    np.testing.assert_equal({name: got[name] for name in fields}, fields)


@pytest.mark.parametrize("kind", KINDS)
def test_a_field_with_one_of_our_names_stays_as_it_is(kind, tmp_path):
    cloud, out = Cloud(np.eye(3), {"confidence": np.arange(3.0)}), predicted(3, 2)
    with pytest.warns(UserWarning, match="already has confidence.*confidence_2"):
        write_prediction(path := tmp_path / f"a.{kind}", cloud, out)
    fields = np.load(path) if kind == "npz" else read_cloud(path).fields
    prefix = "scalar_" * (kind == "ply")
    assert fields[f"{prefix}confidence"].tolist() == [0, 1, 2]
    assert np.array_equal(fields[f"{prefix}confidence_2"], out.confidence)


def test_what_las_cannot_hold_is_named(tmp_path):
    coords = np.r_[np.random.default_rng(0).random((29, 3)), [[1e12, 0, 0]]]
    with pytest.warns(UserWarning, match="1 points lie too far"):
        write_prediction(tmp_path / "a.las", coords, predicted(30, 2))
    assert read_cloud(tmp_path / "a.las").fields["withheld"].tolist() == [0] * 29 + [1]
    words, long = {"kind": np.array(list("abc"))}, {"n" * 33: np.ones(3)}
    with pytest.warns(UserWarning, match="kind is left out"):
        write_prediction(tmp_path / "a.las", Cloud(np.eye(3), words), predicted(3, 2))
    with pytest.raises(ValueError, match="at most 32 bytes"):
        write_prediction(tmp_path / "a.las", Cloud(np.eye(3), long), predicted(3, 2))


@pytest.mark.parametrize(
    ("origin", "size", "error"),
    [([2.35, 48.85, 35], [0.01, 0.01, 30], 1e-8), ([6e8, 6e9, 0], [1e6, 1e6, 3e4], 1e-3)],
    ids=["degrees", "millimetres"],
)
def test_las_keeps_coordinates_in_other_units(origin, size, error, tmp_path):
    coords = origin + size * np.random.default_rng(0).random((99, 3))
    write_prediction(tmp_path / "a.las", coords, predicted(99, 2))
    assert np.abs(read_cloud(tmp_path / "a.las").coords - coords)[:, :2].max() < error


@pytest.mark.parametrize("brightest", [None, 0.01, 255])
def test_our_own_las_reads_back_whatever_its_intensity(brightest, tmp_path):
    points = torch.rand(50, 4) * torch.tensor([9, 9, 1, brightest or 0])
    write_prediction(tmp_path / "a.laz", points if brightest else points[:, :3], predicted(50, 2))
    scale = 255 if brightest == 255 else None
    intensity = read_points(tmp_path / "a.laz", intensity_scale=scale)[:, 3]
    torch.testing.assert_close(intensity * (scale or 1), points[:, 3])


def test_a_source_is_never_replaced(tmp_path):
    cloud, out = read_cloud(source := tile(tmp_path / "in.las")), predicted(60, 2)
    before = source.read_bytes()
    (tmp_path / "soft.las").symlink_to(source)
    os.link(source, tmp_path / "hard.las")
    for name in "in.las", "soft.las", "hard.las":
        for points in cloud, cloud.coords:
            with pytest.raises(ValueError, match="choose another name"):
                write_prediction(tmp_path / name, points, out)
    assert source.read_bytes() == before

    write_prediction(tmp_path / "out.las", cloud, out)
    with pytest.raises(ValueError, match="was read from"):
        write_prediction(tmp_path / "out.las", read_cloud(tmp_path / "out.las"), out)


def test_real_tiles_lose_nothing(real_data, tmp_path):
    for name in "fr_77050_627760.laz", "fr_792000_6272000_left.las":
        cloud = read_cloud(real_data / "aerial" / name)
        write_prediction(tmp_path / "out.laz", cloud, predicted(len(cloud), 2))
        written = read_cloud(tmp_path / "out.laz")
        assert np.array_equal(written.coords, cloud.coords)
        np.testing.assert_equal({key: written.fields[key] for key in cloud.fields}, cloud.fields)
        assert records(written.las_header) == records(cloud.las_header)
