"""The one way from raw rows to predictions. The command, the server, `wellcar.load` and MLflow all take it."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa
import torch

from wellcar.base.errors import UserError
from wellcar.data.tables.cells import as_text, with_numbers
from wellcar.data.tables.names import align
from wellcar.data.tables.origin import Origin, origin, slice_rows
from wellcar.data.tables.reader import read_table
from wellcar.engine.task import Task
from wellcar.model.restore import Restored
from wellcar.model.tables import input_table, output_table

ROWS_AT_A_TIME = 1024
_BLOCK = 128 * ROWS_AT_A_TIME
_NO_SUCH_COLUMN = re.compile(r'Field "(.*)" does not exist in')


def check_predicts(model: Restored) -> None:
    if type(model.task).predict is Task.predict:
        model.task.predict(model.network, pa.table({}))  # It says what to define.


def read_inputs(model: Restored, path: Path) -> Iterator[pa.Table]:
    if model.built_in:
        # The saved encoding was that of the training files.
        model.task.settings = model.task.settings.model_copy(update={"encoding": model.reading.encoding})
    if (own := model.task.read(path)) is not None:
        return own
    return read_table(path, columns=model.columns or None, target=model.target, settings=model.reading)


def given_rows(model: Restored, inputs: Any) -> pa.Table:
    """Rows from Python's values, or JSON's."""
    return input_table(inputs, list(model.inputs), model.columns, model.target)


def predict_rows(model: Restored, rows: pa.Table) -> pa.Table:
    if not rows.num_rows:
        signature = model.task.signature()
        return pa.table({name: pa.nulls(0) for name in (signature and signature[1]) or ["prediction"]})
    rows = align(rows, model.columns)
    if not model.built_in:
        rows = _typed(rows, model.inputs)
    parts = [_predict(model, part) for part in _slices(rows)]
    return pa.concat_tables(parts, promote_options="permissive")


def _typed(rows: pa.Table, inputs: Mapping[str, str]) -> pa.Table:
    """A user's task gets numbers from a CSV as it would from a DataFrame, and text where its signature says so."""
    source = origin(rows)
    from_text = source != Origin() and not source.sparse and all(map(pa.types.is_string, rows.schema.types))
    typed = with_numbers(rows) if from_text else rows
    for index, name in enumerate(rows.column_names):
        if inputs.get(name) == "string":
            typed = typed.set_column(index, name, rows[index] if from_text else as_text(rows[index]))
    return typed


def _slices(rows: pa.Table) -> Iterator[pa.Table]:
    """Each still knows its lines, for an error to name. A cut copies all of those, so a long table is cut twice."""
    for first in range(0, rows.num_rows, _BLOCK):
        block = slice_rows(rows, first, _BLOCK)
        yield from (slice_rows(block, start, ROWS_AT_A_TIME) for start in range(0, block.num_rows, ROWS_AT_A_TIME))


def _predict(model: Restored, rows: pa.Table) -> pa.Table:
    try:
        with torch.no_grad():
            return output_table(model.task.predict(model.network, rows), rows.num_rows, type(model.task).__name__)
    except KeyError as error:
        # A user's task indexes the rows, and should not have to check them first.
        key = str(error.args[0]) if error.args else ""
        missing = match[1] if (match := _NO_SUCH_COLUMN.search(key)) else key
        if missing in rows.column_names or not (match or missing in model.inputs):
            raise
        raise UserError(f"The input has no column {missing!r}. It has: {', '.join(rows.column_names)}.") from None
