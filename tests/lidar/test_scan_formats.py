"""One scan gives the same points in every format, and a bad file is refused by its cause."""

import gzip

import laspy
import numpy as np
import pytest
import torch
from pypcd4 import Encoding, PointCloud

from gmm_nig.lidar import read_points
from gmm_nig.lidar.coverage import check_coverage
from gmm_nig.lidar.datasets import find_scans
from gmm_nig.lidar.projection import Sensor
from gmm_nig.lidar.simulate import simulate_scan

POINTS, RAW = simulate_scan(np.random.default_rng(0), columns=64)


def pcd(encoding):
    def write(path, points):
        fields = "intensity", "x", "y", "z"
        cloud = PointCloud.from_points(points[:, [3, 0, 1, 2]], fields, [np.float32] * 4)
        cloud.save(path, Encoding(encoding))

    return write


def ply(encoding, dtype=None):
    def write(path, points):
        header = ["ply", f"format {encoding} 1.0", f"element vertex {len(points)}"]
        header += [f"property float {name}" for name in ("x", "y", "z", "intensity")]
        with path.open("wb") as file:
            file.write("\n".join([*header, "end_header\n"]).encode())
            file.write(points.astype(dtype).tobytes()) if dtype else np.savetxt(file, points)

    return write


def las(path, points, full_scale=65535):
    data = laspy.create(point_format=1)
    data.header.scales, data.header.offsets = [1e-3] * 3, points[0, :3].round()
    data.x, data.y, data.z = points[:, :3].T.astype(float)
    data.intensity = (points[:, 3] * full_scale).round().astype("u2")
    data.write(path)


def text(delimiter=" ", header="", change=str, encoding="utf-8"):
    def write(path, points):
        rows = [delimiter.join(f"{value:.6f}" for value in row) for row in points]
        path.write_bytes((header + change("\n".join(rows) + "\n")).encode(encoding))

    return write


def bare(path, points):
    points.tofile(path)


def edited(write, change):
    def both(path, points):
        write(path, points)
        path.write_bytes(change(path.read_bytes()))

    return both


def untidy(content):
    return b"\xef\xbb\xbf" + content.replace(b"\n", b" \r\n") + b"\r\n"


def half(content):
    return content[: content.rindex(b"\n", 0, len(content) // 2) + 1]


def named(path, points):
    np.save(path, np.rec.fromarrays(points.T[::-1], names="Intensity,Z,Y,X"))


WRITERS = {
    "B.BIN": bare,
    "ascii.pcd": pcd("ascii"),
    "binary.pcd": pcd("binary"),
    "compressed.pcd": pcd("binary_compressed"),
    "untidy.pcd": edited(pcd("ascii"), untidy),
    "pcd-by-another-name.bin": pcd("binary"),
    "ascii.ply": ply("ascii"),
    "untidy.ply": edited(ply("ascii"), untidy),
    "little.ply": ply("binary_little_endian", "<f4"),
    "big.ply": ply("binary_big_endian", ">f4"),
    "a.las": las,
    "a.laz": las,
    "single.npy": np.save,
    "double.npy": lambda path, points: np.save(path, np.asfortranarray(points, float)),
    "named.npy": named,
    "spaces.txt": text(),
    "text-by-another-name.bin": edited(text(), lambda c: c + b"\n" * (-len(c) % 16)),
    "cloudcompare.asc": text(header="//X Y Z Intensity\n"),
    "commas.csv": edited(text(",", 'A street\n\n"x","y","z","intensity"\n'), untidy),
    "semicolons.csv": text(";", change=lambda rows: rows.replace(".", ",")),
    "tabs.xyz": text("\t", "# a street\n", lambda rows: rows.replace(".", ",")),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_same_labels(name, segmenter, tmp_path):
    WRITERS[name](tmp_path / name, POINTS)
    RAW.tofile((tmp_path / name).with_suffix(".label"))
    (scan,) = find_scans(tmp_path)
    points, expected = scan.points(), torch.from_numpy(POINTS)
    torch.testing.assert_close(points, expected, rtol=0, atol=6e-4 if ".la" in name else 1e-5)
    labels = segmenter.predict(expected).labels
    assert len(labels.unique()) > 2
    assert (segmenter.predict(points).labels == labels).float().mean() > 0.999
    assert np.array_equal(scan.raw_labels(), RAW)


def xyz_only(path, points):
    PointCloud.from_xyz_points(points[:, :3]).save(path)


def changed(write, change):
    return lambda path, points: write(path, change(points))


REFUSED = {
    "short-ascii.pcd": (edited(pcd("ascii"), half), "truncated"),
    "short.pcd": (edited(pcd("binary"), lambda c: c[:-160]), "truncated"),
    "short-compressed.pcd": (edited(pcd("binary_compressed"), half), "truncated"),
    "short-ascii.ply": (edited(ply("ascii"), half), "truncated"),
    "short.ply": (edited(ply("binary_little_endian", "<f4"), half), "truncated"),
    "short.las": (edited(las, lambda c: c[:-280]), "truncated"),
    "short.laz": (edited(las, half), "truncated"),
    "short.npy": (edited(np.save, half), "truncated"),
    "huge.ply": (edited(ply("ascii"), lambda c: c.replace(b"vertex ", b"vertex 9999")), "limit"),
    "empty.pcd": (edited(bare, lambda c: b""), "empty"),
    "headless.pcd": (bare, "named .bin"),
    "plain.pcd": (xyz_only, "lacks intensity"),
    "eight-bits.las": (lambda path, points: las(path, points, 255), "--intensity-scale"),
    "map.las": (changed(las, lambda p: np.add(p, [5e5, 4e6, 0, 0])), "map coordinates"),
    "map.bin": (changed(bare, lambda p: p + np.float32([900, 0, 0, 0])), "map coordinates"),
    "millimetres.npy": (changed(np.save, lambda p: p * [1e3, 1e3, 1e3, 1]), "another unit"),
    "double.bin": (changed(bare, lambda p: p.astype(float)), "float64"),
    "zipped.bin": (edited(bare, gzip.compress), "gzip"),
    "transposed.npy": (changed(np.save, np.transpose), "last axis"),
    "coloured.npy": (changed(np.save, lambda p: np.c_[p, p[:, :2] * 0 + 7]), "unnamed columns"),
    "objects.npy": (changed(np.save, lambda p: p.astype(object)), "Python objects"),
    "three.xyz": (changed(text(), lambda p: p[:, :3]), "x, y, z and intensity"),
    "numbered.txt": (changed(text(), lambda p: np.c_[range(len(p)), p.round()]), "unnamed"),
    "ragged.txt": (text(change=lambda rows: "1 2 3 0\n1 2 3\n" + rows), "on line 2"),
    "gap.csv": (text(",", "x,y,z,intensity\n1,,3,0\n"), "column 2 of line 2"),
    "error.csv": (text(",", "x,y,z,intensity\n#DIV/0!,2,3,0\n"), "column 1 of line 2"),
    "minus.txt": (text(change=lambda rows: rows.replace("-", "−")), "no number in column"),
    "wide.txt": (text(encoding="utf-16"), "UTF-16"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_bad_file_is_refused_by_its_cause(name, tmp_path):
    write, cause = REFUSED[name]
    write(tmp_path / name, POINTS)
    with pytest.raises(ValueError, match=f"{name} .*{cause}"):
        read_points(tmp_path / name)


def test_a_stated_scale_overrides_the_formats(tmp_path):
    las(tmp_path / "a.las", POINTS, 255)
    intensity = read_points(tmp_path / "a.las", intensity_scale=255)[:, 3]
    np.testing.assert_allclose(intensity, POINTS[:, 3], atol=0.002)


def test_a_folder_keeps_every_scan_apart(tmp_path):
    for name in "ascii.pcd", "ascii.ply", "B.BIN":
        WRITERS[name](tmp_path / name, POINTS)
    (tmp_path / "poses.txt").write_text("1 0 0 0 0 1 0 0 0 0 1 0\n")
    assert [scan.key for scan in find_scans(tmp_path)] == ["B", "ascii.pcd", "ascii.ply"]


def test_lost_points_are_counted_and_many_refused(tmp_path):
    extra = [[0, 0, 0, 0]] * 5000 + [[np.nan, 1, 1, 0], [2e4, 0, 0, 0]] + [[5, 0, 5, 0]] * 7
    np.concatenate([POINTS, extra]).astype("f4").tofile(tmp_path / "a.bin")
    scans = find_scans(tmp_path)
    counted = check_coverage(scans, Sensor())
    assert counted[:5] == (1, len(POINTS) + 5009, 5001, 1, 7)
    with pytest.raises(ValueError, match=r"outside the field of view.*--fov-down -25"):
        check_coverage(scans, Sensor(fov_down=-15))
    assert check_coverage(scans, Sensor(fov_down=-15), max_lost=0.5).clamped > 1000

    np.zeros((9, 4), "f4").tofile(tmp_path / "a.bin")
    with pytest.raises(ValueError, match="no return"):
        check_coverage(scans, Sensor())
    np.concatenate([POINTS, [[2e4, 0, 0, 0]] * 900]).astype("f4").tofile(tmp_path / "a.bin")
    with pytest.raises(ValueError, match=r"900 of its .* beyond 10 km"):
        check_coverage(scans, Sensor())


def test_files_as_people_have_them(real_data):
    folder = real_data / "formats"
    image = np.load(folder / "squeezeseg.npy")
    assert np.array_equal(read_points(folder / "squeezeseg.npy"), image[..., :4].reshape(-1, 4))

    body = (folder / "ndt_scan.pcd").read_bytes().split(b"DATA binary\n")[1]
    points = read_points(folder / "ndt_scan.pcd", intensity_scale=255)
    np.testing.assert_allclose(
        points.numpy() * [1, 1, 1, 255], np.frombuffer(body, "<f4").reshape(-1, 4), 1e-6
    )
    with pytest.raises(ValueError, match="intensity from 0 to 215"):
        read_points(folder / "ndt_scan.pcd")
    with pytest.raises(ValueError, match="map coordinates"):
        read_points(folder / "simple.las")

    ouster = find_scans(folder / "rellis_os1.bin")
    with pytest.raises(ValueError, match=r"\(17%\) outside .* --fov-up 17 --fov-down -17"):
        check_coverage(ouster, Sensor())
    counted = check_coverage(ouster, Sensor(fov_up=17, fov_down=-17))
    assert counted.clamped < 100
    assert "--intensity-scale" in str(counted)


@pytest.mark.parametrize("name", ["semantickitti", "nuscenes", "wads"])
def test_the_benchmarks_fit_their_own_sensors(real_data, name):
    scans = find_scans(real_data / name, intensity_scale=255 if name == "wads" else None)
    assert check_coverage(scans, scans[0].benchmark.sensor, max_lost=0.06).dropped == 0
