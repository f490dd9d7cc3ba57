"""Write shards of numbered records, in each format."""

import bz2
import gzip
import io
import json
import lzma
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq

PACKERS = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress}
PACKERS["zst"] = lambda data: pa.compress(data, "zstd", asbytes=True)


def tar_bytes(files):
    with tarfile.open(fileobj=(stream := io.BytesIO()), mode="w") as tar:
        for name, content in files:
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return stream.getvalue()


def write_shard(path, records, rows_in_a_group=7):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(records), path, row_group_size=rows_in_a_group)
        return path
    lines = [json.dumps(record).encode() for record in records]
    if ".tar" in path.suffixes:
        data = tar_bytes(
            (f"{number}.{ending}", line) for number, line in enumerate(lines) for ending in ("json", "copy.bin")
        )
    else:
        data = b"".join(line + b"\n" for line in lines)
    path.write_bytes(PACKERS.get(path.suffix[1:], bytes)(data))
    return path


def write_numbered(folder, ending, counts):
    """Shards with so many records each, numbered from 0 in `id`."""
    first = 0
    for number, count in enumerate(counts):
        records = [{"id": one, "text": "é" * (one % 11)} for one in range(first, first + count)]
        write_shard(folder / f"part-{number:03}.{ending}", records)
        first += count
    return folder


def id_of(record):
    return (json.loads(record["json"]) if "json" in record else record)["id"]
