"""A table of any size."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

_ROWS_AT_A_TIME = 50_000


def write_table(path: Path, rows: int = _ROWS_AT_A_TIME, megabytes: int = 0) -> Path:
    """20 numbers, some with gaps; 4 categories, of 5 to 5,000 values; and a `label` that depends on both kinds.

    Further `rows` follow until the file has its `megabytes`.
    """
    random = np.random.default_rng(0)
    sizes = {"a": 5, "b": 50, "c": 500, "d": 5000}
    words = [pa.array([f"{letter}{index}" for index in range(size)]) for letter, size in sizes.items()]
    with path.open("wb") as file:
        while file.tell() <= megabytes * 1e6:
            numbers = random.normal(size=(20, rows)).round(5)
            codes = [random.integers(len(values), size=rows) for values in words]
            signal = numbers[0] * numbers[1] + np.sin(2 * numbers[2]) + (codes[0] == 0) + random.normal(size=rows) / 2
            gaps = random.random(rows) < 0.02
            columns = {f"x{n}": pa.array(row, mask=gaps if n > 17 else None) for n, row in enumerate(numbers)}
            columns |= {f"c{n}": values.take(codes[n]) for n, values in enumerate(words)}
            columns["label"] = pa.array(np.where(signal > 0.2, "yes", "no"))
            options = pyarrow.csv.WriteOptions(include_header=not file.tell(), quoting_style="none")
            pyarrow.csv.write_csv(pa.table(columns), file, options)
    return path
