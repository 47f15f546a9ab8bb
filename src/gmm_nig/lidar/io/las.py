"""LAS and LAZ files, read and written by laspy."""

import copy
import struct
import warnings
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import numpy as np

from gmm_nig.lidar.io.cloud import RGB, Cloud, Columns, from_columns, scalar_columns
from gmm_nig.lidar.io.errors import check_count, parsing

__all__ = ["read_las", "write_las"]

_CHUNK = 1 << 20  # points; a wrong count in the header then cannot exhaust the memory
_FULL_SCALE = 65535
_NAME_BYTES = 32
_VLR_HEADER_BYTES = 54
_HAS_RANGE = 0b110  # in an extra dimension's options


def read_las(path: Path, limit: int | None) -> Cloud:
    import laspy

    with path.open("rb") as file, parsing("LAS"):
        room, records = struct.unpack("<96xII", file.read(104))
        if records * _VLR_HEADER_BYTES > room:  # laspy would try to read them all
            raise ValueError(f"its header lists {records:,} records in {room:,} bytes")
        file.seek(0)
        header = laspy.LasHeader.read_from(file)
    check_count(header.point_count, limit)
    # laspy would prefer lazrs, which cannot read the first version of the compression.
    with parsing("LAS"), laspy.open(path, laz_backend=laspy.LazBackend.Laszip) as reader:
        header = reader.header
        chunks = [chunk.array for chunk in reader.chunk_iterator(_CHUNK)]
        array = np.concatenate([np.empty(0, header.point_format.dtype()), *chunks])
        del chunks
    _merge_descriptions(header)
    array = array.view(header.point_format.dtype())
    las = laspy.ScaleAwarePointRecord(array, header.point_format, header.scales, header.offsets)
    names = [name for name in header.point_format.dimension_names if name not in ("X", "Y", "Z")]
    columns = {name: np.asarray(las[name]) for name in (*names, "x", "y", "z")}
    return replace(from_columns(columns, header.point_count), las_header=header)


def write_las(file: IO[bytes], cloud: Cloud, compress: bool = False) -> None:
    """LAS 1.4, on the header of the cloud's source if that was LAS too."""
    import laspy

    finite = np.isfinite(cloud.coords).all(1)
    if cloud.las_header is None:
        header = laspy.LasHeader(version="1.4", point_format=8 if "nir" in cloud.fields else 7)
        header.scales, header.offsets = _grid(cloud.coords[finite])
        columns = _with_las_conventions(cloud, list(header.point_format.dimension_names))
    else:
        header, columns = copy.copy(cloud.las_header), cloud.fields
        _adopt_header(header)
    header.generating_software = "gmm-nig"
    if header.point_format.id >= 6 or not header.vlrs.get("GeoKeyDirectoryVlr"):
        header.global_encoding.wkt = True

    own = set(header.point_format.extra_dimension_names)
    described = {e.name: e for e in _extra_bytes(header) if e.format_name() in own}
    columns = _add_dimensions(header, columns)
    las = laspy.ScaleAwarePointRecord.zeros(len(cloud), header=header)
    steps, stored = _quantise(cloud.coords, header)
    if far := int((finite & ~stored).sum()):
        message = f"{far:,} points lie too far from the rest, and are withheld; PLY holds them"
        warnings.warn(message, stacklevel=3)
    columns["withheld"] = (~stored | columns.get("withheld", 0)).astype("u1")
    for name, values in [*zip("XYZ", steps.T, strict=True), *columns.items()] if len(las) else ():
        las[name] = values

    # laspy forgets the source's "no data" values, and declares the first point's as the range.
    entries = [described.get(entry.name, entry) for entry in _extra_bytes(header)]
    content = b"".join(_with_range(entry, las.array[entry.format_name()]) for entry in entries)
    header.vlrs.extract("ExtraBytesVlr")
    header.vlrs.append(laspy.VLR("LASF_Spec", 4, "Extra Bytes Record", content))
    options = {"laz_backend": laspy.LazBackend.Laszip, "encoding_errors": "ignore"}
    with laspy.LasWriter(file, header, compress, closefd=False, **options) as writer:
        writer.write_points(las)
        writer.write_evlrs(header.evlrs or [])


def _merge_descriptions(header: Any) -> None:
    """TerraScan describes each extra dimension in a record of its own, and laspy reads one."""
    import laspy

    whole = laspy.PointFormat(header.point_format.id)
    for record in header.vlrs.get("ExtraBytesVlr"):
        for dimension in record.type_of_extra_dims():
            whole.add_extra_dimension(dimension)
    if whole.size == header.point_format.size:
        header.point_format.dimensions = whole.dimensions


def _adopt_header(header: Any) -> None:
    """Make a shallow copy of a source's header independent of it, and fit for more dimensions."""
    import laspy

    # A COPC index and the compression's parameters describe the old file's bytes.
    stale = "copc", "laszip encoded"
    for name, value in vars(header).items():
        if isinstance(value, laspy.vlrs.vlrlist.VLRList):
            value = type(value)(record for record in value if record.user_id not in stale)
        vars(header)[name] = copy.deepcopy(value)
    for record in header.vlrs.get("GeoKeyDirectoryVlr"):  # laspy counts padding as keys
        record.geo_keys = [key for key in record.geo_keys if key.id]
        record.geo_keys_header.number_of_keys = len(record.geo_keys)
    # Earlier versions have no extra dimensions, so other programs would not look for ours.
    header.version = max(header.version, laspy.header.Version(1, 4))


def _grid(coords: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each axis's step and offset. The step is 10⁻⁴, unless the unit is far from a metre."""
    if not len(coords):
        return np.full(3, 1e-4), np.zeros(3)
    offsets = np.median(coords, 0)
    typical, farthest = np.quantile(np.abs(coords - offsets), [0.9, 1], 0, method="lower")
    finer = np.ceil(np.log10(farthest.clip(1e-3))) - 6  # for degrees
    # For a large tile in millimetres, but not for a few stray points.
    coarser = np.ceil(np.log10(np.minimum(farthest, 10 * typical).clip(1e-3))) - 9
    return 10.0 ** np.maximum(np.minimum(-4, finer), coarser), offsets.round()


def _quantise(coords: np.ndarray, header: Any) -> tuple[np.ndarray, np.ndarray]:
    """Whole steps, and which points they can hold. The others go where they widen no bounds."""
    steps = ((coords - header.offsets) / header.scales).round()
    stored = (np.abs(steps) <= np.iinfo("i4").max).all(1)
    steps[~stored] = steps[stored.argmax()] if stored.any() else 0
    return steps.astype("i4"), stored


def _with_las_conventions(cloud: Cloud, standard: list[str]) -> Columns:
    """Fields from another format, with single returns, and intensity and colours in 16 bits."""
    spelt = {name.replace("_", ""): name for name in standard}  # PDAL writes GpsTime for gps_time
    columns = dict.fromkeys(("return_number", "number_of_returns"), np.ones(len(cloud), "u1"))
    for name, values in cloud.fields.items():
        usual = spelt.get(name.lower().removeprefix("scalar_").replace("_", ""), name)
        columns[name if usual in cloud.fields else usual] = values
    for name in RGB:
        if name in columns and columns[name].dtype == np.uint8:
            columns[name] = columns[name].astype("u2") * 257
    if (intensity := cloud.intensity) is not None and intensity.dtype != np.uint16:
        columns["source_intensity"] = intensity
        shown = np.nan_to_num(intensity.astype(float), posinf=0)
        scale = _FULL_SCALE if shown.max(initial=0) <= 1.001 else 1
        columns["intensity"] = (shown * scale).round().clip(0, _FULL_SCALE).astype("u2")
    return columns


def _add_dimensions(header: Any, fields: Columns) -> Columns:
    """The fields by their names in the file. Those that no dimension can hold get a new one."""
    import laspy

    known = {dimension.name: dimension for dimension in header.point_format.dimensions}
    columns, added = {}, []
    for name, values in scalar_columns(fields, whole=known).items():
        if name in known and _fits(values, known[name]):
            columns[name] = values if known[name].is_scaled else values.astype(_type(known[name]))
            continue
        name = f"source_{name}" if name in known else name
        if len(name.encode()) > _NAME_BYTES:
            raise ValueError(
                f"expected names of at most {_NAME_BYTES} bytes for LAS, got {name!r}; "
                "rename it in cloud.fields, or write PLY"
            )
        columns[name] = values
        added.append(laspy.ExtraBytesParams(name, values.dtype))
    header.add_extra_dims(added)
    return columns


def _fits(values: np.ndarray, dimension: Any) -> bool:
    """Whether the dimension holds the values exactly."""
    if dimension.is_scaled:
        return True
    with np.errstate(invalid="ignore"):
        stored = values.astype(_type(dimension))
    too_large = dimension.dtype is None and (stored > dimension.max).any()
    return not too_large and np.array_equal(stored, values, equal_nan=values.dtype.kind == "f")


def _type(dimension: Any) -> np.dtype:
    """A dimension of a few bits has no type of its own."""
    return np.dtype("u1") if dimension.dtype is None else dimension.dtype.base


def _extra_bytes(header: Any) -> list[Any]:
    """The descriptions of the extra dimensions."""
    return [e for record in header.vlrs.get("ExtraBytesVlr") for e in record.extra_bytes_structs]


def _with_range(entry: Any, values: np.ndarray) -> bytes:
    """An extra dimension's 192 bytes, with the minimum at byte 64 and the maximum at byte 88."""
    content = bytearray(entry)
    if entry.data_type:  # 0 is untyped bytes, whose options hold their number
        missing = np.nan if entry.no_data is None else entry.no_data
        values = values[(values == values) & (values != missing)]
        content[3] &= ~_HAS_RANGE
        if len(values) and entry.num_elements() == 1:
            content[3] |= _HAS_RANGE
            bounds = np.array([values.min(), 0, 0, values.max(), 0, 0], values.dtype)
            content[64:112] = bounds.astype(f"<{values.dtype.kind}8").tobytes()
    return bytes(content)
