"""SageMaker's serving contract as a web application: rows from a request, and a reply in the client's format."""

import asyncio
import base64
import binascii
import io
import json
import traceback
from collections.abc import Mapping
from typing import Any

import pyarrow as pa
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from wellcar.base import console
from wellcar.base.errors import UserError
from wellcar.base.text import decode, find_encoding
from wellcar.data.kinds import PARQUET, UNPACKERS, ZIP, ZSTD
from wellcar.data.tables.reader import read_body
from wellcar.data.tables.records import REQUEST_KEYS
from wellcar.model.inference import given_rows, predict_rows
from wellcar.model.output import json_rows, write_csv
from wellcar.model.restore import Restored

_MEGABYTE = 1 << 20
# What a task's own conversions raise on a value that they cannot take.
_BAD_VALUE = (ValueError, TypeError, LookupError, pa.ArrowException)
CSV, JSON, JSON_LINES, TEXT, IMAGE = "text/csv", "application/json", "application/jsonlines", "text/plain", "image/*"
_SPELLINGS = {
    "application/csv": CSV,
    "text/tab-separated-values": CSV,
    "application/jsonl": JSON_LINES,
    "application/x-jsonlines": JSON_LINES,
    "application/x-ndjson": JSON_LINES,
    "application/x-image": IMAGE,
}
# What curl and SageMaker's Predictor send when they are not told.
_UNTOLD = ("", "application/x-www-form-urlencoded", "application/octet-stream")
# A small gzip or zip can hold any amount, which the limit on a request's size would not see.
_PACKED = (*UNPACKERS, ZIP, PARQUET, ZSTD)


def application(model: Restored, max_request_mb: float) -> Starlette:
    # One prediction at a time, since each uses every core. It runs on a thread, so /ping still answers.
    turn = asyncio.Lock()

    async def ping(_: Request) -> Response:
        return Response()

    async def invocations(request: Request) -> Response:
        types = (request.headers.get(name, "") for name in ("content-type", "accept"))
        try:
            body = await _body(request, max_request_mb)
            async with turn:
                reply, kind = await run_in_threadpool(invoke, model, body, *types)
        except ClientDisconnect:
            return Response(status_code=400)
        except UserError as error:
            return _failure(error.status if isinstance(error, Refusal) else 400, str(error))
        except Exception as error:
            console.write(traceback.format_exc())
            status = 422 if isinstance(error, _BAD_VALUE) else 500
            return _failure(status, f"The model failed on these rows: {type(error).__name__}: {error}")
        return Response(reply, media_type=kind)

    # No /execution-parameters: its defaults suit us, and the service and the SDK's local mode spell its values apart.
    routes = [
        Route("/ping", ping, methods=["GET", "POST"]),
        Route("/invocations", invocations, methods=["POST"]),
    ]
    return Starlette(routes=routes, exception_handlers={HTTPException: _no_such_route})


async def _body(request: Request, max_mb: float) -> bytes:
    too_large = Refusal(413, f"The request is over {max_mb:g} MB. Send fewer rows, or raise --max_request_mb.")
    if int(request.headers.get("content-length", 0)) > max_mb * _MEGABYTE:
        raise too_large
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > max_mb * _MEGABYTE:
            raise too_large
    return bytes(body)


def _no_such_route(_: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    return _failure(error.status_code, f"{error.detail}. Use GET /ping, or POST /invocations.")


def _failure(status: int, message: str) -> Response:
    return JSONResponse({"error": console.safe(message[:2000]).encode(errors="replace").decode()}, status)


class Refusal(UserError):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def invoke(model: Restored, body: bytes, content_type: str, accept: str) -> tuple[bytes, str]:
    """The reply, and its content type."""
    kind = _request_type(model, content_type, body)
    reply, header = _reply_type(accept, kind)
    if not body.strip() or not (rows := _rows(model, kind, body, content_type)).num_rows:
        raise UserError("The request has no rows.")
    results = predict_rows(model, rows)
    if reply == CSV:
        # No header unless asked: batch transform joins the replies to a file's parts, line by line.
        file = io.BytesIO()
        write_csv([results], file, header=header, verbatim=True)
        return file.getvalue(), reply
    lines = json_rows(results)
    text = f'{{"predictions": [{", ".join(lines)}]}}' if reply == JSON else "\n".join(lines)
    return f"{text}\n".encode(), reply


def _media_type(header: str) -> str:
    name = header.partition(";")[0].strip().lower()
    return IMAGE if name.startswith("image/") else _SPELLINGS.get(name, name)


def _request_type(model: Restored, content_type: str, body: bytes) -> str:
    kind, takes_files = _media_type(content_type), list(model.inputs.values()) == ["binary"]
    if kind in _UNTOLD:
        is_json = body[:100].lstrip(b"\xef\xbb\xbf \t\r\n").startswith((b"[", b"{"))
        kind = JSON if is_json else IMAGE if takes_files else CSV
    if kind == TEXT and len(model.inputs) != 1:
        kind = CSV
    offered = [JSON, JSON_LINES, IMAGE] if takes_files else [CSV, JSON, JSON_LINES, TEXT]
    if kind not in offered:
        raise Refusal(415, f"This model does not take {content_type}. Set Content-Type to {', '.join(offered)}.")
    if kind != IMAGE and body.startswith(_PACKED):
        raise Refusal(415, "The request is compressed or binary. Send plain CSV, JSON or JSON Lines.")
    return kind


def _reply_type(accept: str, request: str) -> tuple[str, bool]:
    for choice in accept.lower().replace(" ", "").split(","):
        kind = _media_type(choice)
        if kind in ("", "*/*"):
            kind = request if request in (CSV, JSON_LINES) else JSON
        kind = {"text/*": CSV, "application/*": JSON}.get(kind, kind)
        if kind in (CSV, JSON, JSON_LINES):
            return kind, "header=present" in choice
    raise Refusal(406, f"There is no reply as {accept}. Set Accept to {CSV}, {JSON} or {JSON_LINES}.")


def _rows(model: Restored, kind: str, body: bytes, content_type: str) -> pa.Table:
    """Never through the task's `read`: that may open the paths in a table, which a client must not get to ask for."""
    if kind == CSV:
        return read_body(body, content_type, columns=model.columns or None, target=model.target)
    if kind == IMAGE:
        return given_rows(model, [body])
    text = decode(body, find_encoding(body, "utf-8").upper(), "The request", "Encode it as UTF-8.")
    if kind == TEXT:
        return given_rows(model, _lines(text))
    return _decoded(given_rows(model, _json_rows(text, kind, model.inputs)), model.inputs)


def _lines(text: str) -> list[str]:
    """Not `splitlines`, which also breaks at characters that JSON allows inside a string."""
    return [line.removesuffix("\n") for line in io.StringIO(text, newline=None)]


def _json_rows(text: str, kind: str, inputs: Mapping[str, str]) -> Any:
    if kind == JSON_LINES:
        return [_parse(line, number) for number, line in enumerate(_lines(text), 1) if line.strip()]
    rows = _parse(text, 1)
    if isinstance(rows, dict) and len(rows) == 1 and (key := next(iter(rows))) in REQUEST_KEYS and key not in inputs:
        rows = rows[key]
        if key == "dataframe_split":
            try:
                return [dict(zip(rows["columns"], row, strict=True)) for row in rows["data"]]
            except (KeyError, TypeError, ValueError):
                raise UserError("dataframe_split needs `columns`, and `data` with a value for each of them.") from None
    return [rows] if isinstance(rows, str) else rows


def _parse(text: str, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        advice = f" For a row on each line, set Content-Type to {JSON_LINES}." if error.msg == "Extra data" else ""
        place = f"line {first_line + error.lineno - 1}, column {error.colno}"
        raise UserError(f"The request is not JSON at {place}: {error.msg}.{advice}") from None
    except (RecursionError, ValueError):
        raise UserError("The request's JSON is nested too deeply, or holds a number of thousands of digits.") from None


def _decoded(rows: pa.Table, inputs: Mapping[str, str]) -> pa.Table:
    """JSON carries bytes as base64, as it does for MLflow."""
    for index, field in enumerate(rows.schema):
        if inputs.get(field.name) == "binary" and pa.types.is_string(field.type):
            try:
                cells = [text and base64.b64decode(text.rpartition(",")[2]) for text in rows[index].to_pylist()]
            except (binascii.Error, ValueError):
                raise UserError(f"{field.name!r} must be a file's bytes in base64, not its name.") from None
            rows = rows.set_column(index, field.name, pa.array(cells, pa.binary()))
    return rows
