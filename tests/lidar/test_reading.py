"""One scan gives the same points in every format, and a bad file is refused by its cause."""

import gzip
import struct

import laspy
import numpy as np
import pytest
import torch
from pypcd4 import Encoding, PointCloud

from gmm_nig.lidar import read_cloud, read_points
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


def replaced(write, *pairs):
    def change(content):
        for old, new in pairs:
            assert old in content
            content = content.replace(old, new, 1)
        return content

    return edited(write, change)


def late_comment(rows):
    lines = rows.splitlines(keepends=True)
    return "".join([*lines[:20], "# x y z intensity\n", *lines[20:]])


def first_compressor(path, points):
    """The first LAZ had no chunks: neither their table nor the 8 bytes that point to it."""
    las(path, points)
    content, start = bytearray(path.read_bytes()), laspy.open(path).header.offset_to_point_data
    content[content.index(b"laszip encoded") + 52] = 1
    (table,) = struct.unpack_from("<q", content, start)
    path.write_bytes(content[:start] + content[start + 8 : table])


PCL_ELEMENTS = b"element face 0\nelement camera 1\nproperty float view_px\nend_header"
NO_VALUES = [
    (b"FIELDS ", b"FIELDS _ "),
    (b"SIZE ", b"SIZE 1 "),
    (b"TYPE ", b"TYPE U "),
    (b"COUNT ", b"COUNT 0 "),
]

WRITERS = {
    "ros.pcd": replaced(pcd("binary"), *NO_VALUES),
    "old.pcd": replaced(pcd("ascii"), (b"VERSION 0.7", b"VERSION .5"), (b"COUNT 1 1 1 1\n", b"")),
    "pcl.ply": edited(
        replaced(ply("binary_little_endian", "<f4"), (b"end_header", PCL_ELEMENTS)),
        lambda content: content + bytes(4),
    ),
    "plural.ply": replaced(ply("ascii"), (b"intensity", b"intensities\ncomment caf\xe9")),
    "first-compressor.laz": first_compressor,
    "counted.pts": text(header=f"{len(POINTS)}\n"),
    "counted.txt": text(header=f"{len(POINTS)}\n"),
    "late-comment.txt": text(change=late_comment),
    "pandas.csv": text(",", "0,1,2,3\n"),
    "savetxt.csv": text(",", "# x y z intensity\n"),
    "trailing.csv": text(", ", "x, y, z, i,\n", lambda rows: rows.replace("\n", ",\n") + ",,,\n"),
    "survey.csv": text(",", "Easting,Northing,Elevation,Intensity\n"),
    "latin.txt": text(header="# Straße\n", encoding="cp1252"),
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
def test_every_format_gives_the_same_points(name, tmp_path):
    WRITERS[name](tmp_path / name, POINTS)
    RAW.tofile((tmp_path / name).with_suffix(".label"))
    (scan,) = find_scans(tmp_path)
    points, expected = scan.points(), torch.from_numpy(POINTS)
    torch.testing.assert_close(points, expected, rtol=0, atol=6e-4 if ".la" in name else 1e-5)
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
    "degrees.npy": (
        changed(np.save, lambda p: p * [1e-5, 1e-5, 1, 1] + [2, 48, 30, 0]),
        "degrees",
    ),
    "many-records.las": (edited(las, lambda c: c[:100] + b"\xff" * 4 + c[104:]), "records"),
    "miscounted.pts": (text(header="7\n"), "header says 7"),
    "whole.csv": (text(",", "0,1,2,3\n", lambda _: "4,5,6,0\n"), "or a point"),
    "thousands.csv": (text(";", "x;y;z;i\n1,5;2;3;0\n1.234,5;2;3;0\n"), "line 3.*thousands"),
    "mixed.tsv": (text("\t", "1,234\t2.5\t3\t0\n"), "line 1.*thousands"),
    "units.csv": (text(",", "x,y,z,i\nm,m,m,-\n"), "line 2"),
    "twice.csv": (text(",", "x,y,z,X\n"), "two columns named x"),
    "double.bin": (changed(bare, lambda p: p.astype(float)), "float64"),
    "zipped.bin": (edited(bare, gzip.compress), "gzip"),
    "transposed.npy": (changed(np.save, np.transpose), "last axis"),
    "coloured.npy": (changed(np.save, lambda p: np.c_[p, p[:, :2] * 0 + 7]), "lacks intensity"),
    "objects.npy": (changed(np.save, lambda p: p.astype(object)), "Python objects"),
    "three.xyz": (changed(text(), lambda p: p[:, :3]), "lacks intensity"),
    "numbered.txt": (changed(text(), lambda p: np.c_[range(len(p)), p.round()]), "unnamed"),
    "ragged.txt": (text(change=lambda rows: "1 2 3 0\n1 2 3\n" + rows), "line 2"),
    "gap.csv": (text(",", "x,y,z,intensity\n1,,3,0\n"), "line 2.*column 2"),
    "error.csv": (text(",", "x,y,z,intensity\n#DIV/0!,2,3,0\n"), "line 2.*column 1"),
    "minus.txt": (text(change=lambda rows: rows.replace("-", "−")), "line 1.*'−"),
    "wide.txt": (text(encoding="utf-16"), "UTF-16"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_bad_file_is_refused_by_its_cause(name, tmp_path):
    write, cause = REFUSED[name]
    write(tmp_path / name, POINTS)
    with pytest.raises(ValueError, match=f"{name} .*{cause}"):
        read_points(tmp_path / name)


MAP = np.array(
    [[651000.125, 6862000.25, 35.5], [651001.5, 6862002.75, 36.25], [651003, 6862001, 3]]
)


@pytest.mark.parametrize("name", ["a.las", "a.ply", "a.pcd", "a.npy", "a.xyz"])
def test_a_cloud_needs_no_intensity_and_keeps_its_map_coordinates(name, tmp_path):
    path = tmp_path / name
    if name == "a.las":
        las(path, np.c_[MAP, np.zeros(3)])
    elif name == "a.ply":
        properties = "".join(f"property double {axis}\n" for axis in "xyz")
        header = f"ply\nformat binary_big_endian 1.0\nelement vertex 3\n{properties}end_header\n"
        path.write_bytes(header.encode() + MAP.astype(">f8").tobytes())
    elif name == "a.pcd":
        PointCloud.from_points(MAP, list("xyz"), [np.float64] * 3).save(path)
    else:
        (np.save if name == "a.npy" else text())(path, MAP)
    cloud = read_cloud(path)
    assert cloud.coords.dtype == np.float64
    np.testing.assert_allclose(cloud.coords, MAP, rtol=0, atol=1e-8)
    assert name == "a.las" or (cloud.fields, cloud.intensity) == ({}, None)


def test_a_table_keeps_its_names_words_gaps_and_nanoseconds(tmp_path):
    (path := tmp_path / "a.csv").write_text(
        ",Z,Y,X,Time,Kind,Width\n"
        '0,3,2,1,1700000000123456789,"car, parked",1.5\n'
        "1,6,5,4,1700000000123456790,tree,\n"
    )
    cloud = read_cloud(path)
    assert cloud.coords.tolist() == [[1, 2, 3], [4, 5, 6]]
    expected = {
        "column_0": [0, 1],
        "Time": [1700000000123456789, 1700000000123456790],
        "Kind": ["car, parked", "tree"],
        "Width": [1.5, np.nan],
    }
    np.testing.assert_equal({k: v.tolist() for k, v in cloud.fields.items()}, expected)


@pytest.mark.parametrize(
    ("rest", "names"),
    [
        ([[0.5]], ["intensity"]),
        ([[0.5, 7]], ["intensity", "ring"]),
        ([[0.5, 7.5, 1]], ["intensity", "range", "column_5"]),
        ([[255, 128, 0]], ["column_3", "column_4", "column_5"]),
    ],
)
def test_unnamed_columns_are_named_only_where_that_is_safe(rest, names, tmp_path):
    np.save(tmp_path / "a.npy", np.c_[[[4.5, 6, 0]], rest])
    fields = read_cloud(tmp_path / "a.npy").fields
    assert {name: values[0] for name, values in fields.items()} == dict(
        zip(names, rest[0], strict=True)
    )


def test_decimal_commas_need_not_be_in_the_first_row(tmp_path):
    (tmp_path / "a.csv").write_text("0;0;0\n1,5;2;-3,25\n")
    assert read_cloud(tmp_path / "a.csv").coords.tolist() == [[0, 0, 0], [1.5, 2, -3.25]]


def test_a_pcd_gives_its_packed_colour_and_no_padding(tmp_path):
    header = "FIELDS x y z _ rgb\nSIZE 4 4 4 1 4\nTYPE F F F U F\nCOUNT 1 1 1 4 1\nPOINTS 1\n"
    body = struct.pack("<3f4xI", 1, 2, 3, 0x102030)
    (tmp_path / "a.pcd").write_bytes(f"{header}DATA binary\n".encode() + body)
    fields = read_cloud(tmp_path / "a.pcd").fields
    assert {k: v.tolist() for k, v in fields.items()} == {"red": [16], "green": [32], "blue": [48]}


@pytest.mark.parametrize(
    "name", ["big.ply", "named.npy", "binary.pcd", "a.laz", "spaces.txt", "B.BIN"]
)
def test_torch_takes_every_array_and_a_limit_is_kept(name, tmp_path):
    WRITERS[name](tmp_path / name, POINTS)
    cloud = read_cloud(tmp_path / name, max_points=len(POINTS))
    for values in cloud.coords, *cloud.fields.values():
        assert values.flags.writeable
        assert len(torch.from_numpy(values)) == len(POINTS)
    with pytest.raises(ValueError, match="above the limit of 99"):
        read_cloud(tmp_path / name, max_points=99)


def test_the_columns_of_a_bin_follow_its_name_or_the_caller(tmp_path):
    np.c_[POINTS, np.arange(len(POINTS)) % 32].astype("f4").tofile(tmp_path / "a.pcd.bin")
    assert list(read_cloud(tmp_path / "a.pcd.bin").fields) == ["intensity", "ring"]
    POINTS[:, :3].tofile(tmp_path / "a.bin")
    assert np.array_equal(read_cloud(tmp_path / "a.bin", 3).coords, POINTS[:, :3])


def test_other_tools_files_read_as_the_clean_one(real_data):
    clean = read_points(real_data / "odd/clean.bin")
    same = {path.name: read_points(path).equal(clean) for path in (real_data / "odd").iterdir()}
    assert len(same) > 6
    assert all(same.values()), same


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
