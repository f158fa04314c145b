"""The ASGI application. It is written without a framework, so that a chunk costs one `send`."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import orjson
import prometheus_client

from lockstep_router import admission
from lockstep_router.api import tgi
from lockstep_router.api.call import BodyTooLarge, Call, Json, event
from lockstep_router.api.openai import list_models
from lockstep_router.api.openai_chat import ChatCall
from lockstep_router.api.openai_completions import CompletionCall
from lockstep_router.errors import InvalidRequest, Overloaded, RequestError, Unavailable, explain
from lockstep_router.generation import Generation
from lockstep_router.service import Service

Receive = Callable[[], Awaitable[Json]]
Send = Callable[[Json], Awaitable[None]]
Headers = Sequence[tuple[bytes, bytes]]

CALLS: dict[str, type[Call]] = {
    "/v1/chat/completions": ChatCall,
    "/v1/completions": CompletionCall,
    "/": tgi.RootCall,
    "/generate": tgi.GenerateCall,
    "/generate_stream": tgi.StreamCall,
}
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    # Or nginx would hold the events back.
    (b"x-accel-buffering", b"no"),
]
_KEEP_ALIVE = b": keep-alive\n\n"


class Response:
    def __init__(self, send: Send) -> None:
        self._send = send
        self.started = False

    async def start(self, status: int, headers: Headers) -> None:
        self.started = True
        await self._send({"type": "http.response.start", "status": status, "headers": headers})

    def write(self, data: bytes) -> Awaitable[None]:
        return self._send({"type": "http.response.body", "body": data, "more_body": True})

    async def end(self) -> None:
        """Returns once the kernel has taken all that was written."""
        await self._send({"type": "http.response.body"})

    async def whole(
        self, status: int, body: bytes, headers: Headers = (), kind: str = "application/json"
    ) -> None:
        own = [(b"content-type", kind.encode()), (b"content-length", b"%d" % len(body))]
        await self.start(status, [*own, *headers])
        await self.write(body)
        await self.end()

    async def json(self, status: int, content: object, headers: Headers = ()) -> None:
        await self.whole(status, orjson.dumps(content), headers)


class HttpApp:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._pages: dict[str, Callable[[Response], Awaitable[None]]] = {
            "/": self._health,
            "/health": self._health,
            "/live": lambda response: response.whole(200, b"", kind="text/plain"),
            "/info": lambda response: response.json(200, tgi.info(service)),
            "/v1/models": lambda response: response.json(200, list_models(service)),
            "/metrics": self._metrics,
        }

    async def __call__(self, scope: dict[str, Any], receive: Receive, send: Send) -> None:
        method, path, response = scope["method"], scope["path"], Response(send)
        connection = scope["state"]["connection"]
        connection.handler = asyncio.current_task()
        try:
            if method == "POST" and path in CALLS:
                await self._call(CALLS[path], scope["headers"], receive, response)
            elif method in ("GET", "HEAD") and path in self._pages:
                await self._pages[path](response)
            else:
                await self._no_route(path, response)
        except asyncio.CancelledError:
            # The client has gone. uvicorn would log that as a fault of ours.
            return
        finally:
            connection.handler = None

    async def _call(
        self, kind: type[Call], headers: Headers, receive: Receive, response: Response
    ) -> None:
        service = self._service
        try:
            with service.admission.admit() as ticket:
                call = await self._parse(kind, await self._read_body(headers, receive))
                async with service.generate(call.request, ticket) as generation:
                    respond = self._stream if call.streams else self._answer
                    await respond(call, generation, response)
        except RequestError as error:
            status, content = kind.error(error)
            if response.started:
                await response.write(event(content) + kind.END)
                await response.end()
            else:
                await response.json(status, content, _retry_headers(error))

    async def _parse(self, kind: type[Call], body: bytes) -> Call:
        return await self._service.parse(body, lambda: kind(body, self._service))

    async def _stream(self, call: Call, generation: Generation, response: Response) -> None:
        await response.start(200, [*_STREAM_HEADERS, _seed_header(call)])
        unfinished = len(generation.choices)
        async for output in generation:
            data = _KEEP_ALIVE if output.is_keep_alive else call.events(output)
            unfinished -= output.finish is not None
            await response.write(data if unfinished else data + call.END)
        await response.end()

    async def _answer(self, call: Call, generation: Generation, response: Response) -> None:
        outputs = await generation.collect()
        body = await self._service.render(
            call.request, outputs, lambda: orjson.dumps(call.answer(outputs))
        )
        await response.whole(200, body, [_seed_header(call)])

    async def _read_body(self, headers: Headers, receive: Receive) -> bytes:
        self._check_size(int(dict(headers).get(b"content-length", 0)), "has")
        body = bytearray()
        try:
            async with asyncio.timeout(admission.STALL_SECONDS):
                while (message := await receive())["type"] == "http.request":
                    body += message["body"]
                    self._check_size(len(body), "has at least")
                    if not message["more_body"]:
                        return bytes(body)
        except TimeoutError as error:
            raise InvalidRequest(
                f"The body did not arrive within {admission.STALL_SECONDS:g} seconds."
            ) from error
        raise asyncio.CancelledError

    def _check_size(self, size: int, has: str) -> None:
        limit = self._service.settings.limits.payload_limit
        if size > limit.value:
            raise BodyTooLarge(
                f"The body {has} {size} bytes, but at most {limit.value} are allowed. "
                f"{explain(limit)}"
            )

    async def _health(self, response: Response) -> None:
        if self._service.ready:
            await response.whole(200, b"", kind="text/plain")
        else:
            reason = self._service.admission.refusal or "The shards are not ready."
            await response.json(503, {"error": reason, "error_type": "healthcheck"})

    async def _metrics(self, response: Response) -> None:
        text = prometheus_client.generate_latest(self._service.registry)
        await response.whole(200, text, kind="text/plain; version=0.0.4; charset=utf-8")

    async def _no_route(self, path: str, response: Response) -> None:
        methods = ["GET", "HEAD"] * (path in self._pages) + ["POST"] * (path in CALLS)
        allowed = ", ".join(methods)
        routes = ", ".join(sorted({*CALLS, *self._pages}))
        message = f"This route takes {allowed}." if allowed else f"The routes are {routes}."
        kind = CompletionCall if path.startswith("/v1/") else tgi.GenerateCall
        _, content = kind.error(InvalidRequest(message))
        headers = [(b"allow", allowed.encode())] if allowed else []
        await response.json(405 if allowed else 404, content, headers)


def _retry_headers(error: RequestError) -> Headers:
    if isinstance(error, Overloaded | Unavailable):
        return [(b"retry-after", b"1")]
    # OpenAI's SDKs retry a 500, and each try of a request that crashes the shards costs restarts.
    return [(b"x-should-retry", b"false")]


def _seed_header(call: Call) -> tuple[bytes, bytes]:
    return b"x-seed", b"%d" % call.request.seed
