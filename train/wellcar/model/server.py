"""SageMaker's serving contract, as a web application."""

import asyncio
import traceback

import pyarrow as pa
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from wellcar.base import console
from wellcar.base.errors import UserError
from wellcar.model.protocol import Refusal, invoke
from wellcar.model.restore import Restored

_MEGABYTE = 1 << 20
# What a task's own conversions raise on a value that they cannot take.
_BAD_VALUE = (ValueError, TypeError, LookupError, pa.ArrowException)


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
