"""Stands where SageMaker does: maps the runtime API's URLs, and frames a stream as its events."""

import json
import struct
import threading
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx


def event(payload):
    fields = {":message-type": "event", ":event-type": "PayloadPart"}
    headers = b"".join(
        struct.pack(f">B{len(k)}sBH{len(v)}s", len(k), k.encode(), 7, len(v), v.encode())
        for k, v in fields.items()
    )
    message = struct.pack(">II", 16 + len(headers) + len(payload), len(headers))
    message += struct.pack(">I", zlib.crc32(message)) + headers + payload
    return message + struct.pack(">I", zlib.crc32(message))


class Proxy(ThreadingHTTPServer):
    def __init__(self, container_url):
        super().__init__(("127.0.0.1", 0), Handler)
        self.container_url = container_url
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        kept = ("content-type", "accept", "x-amzn-sagemaker-")
        headers = {k: v for k, v in self.headers.items() if k.lower().startswith(kept)}
        url = f"{self.server.container_url}/invocations"
        with httpx.stream("POST", url, content=body, headers=headers, timeout=120) as reply:
            if reply.status_code != 200:
                error = {
                    "OriginalStatusCode": reply.status_code,
                    "OriginalMessage": reply.read().decode(),
                }
                self.begin(424, {"x-amzn-ErrorType": "ModelError"})
                self.wfile.write(json.dumps(error).encode())
            elif self.path.endswith("/invocations-response-stream"):
                self.begin(200, {"X-Amzn-SageMaker-Content-Type": reply.headers["content-type"]})
                self.wfile.writelines(map(event, reply.iter_bytes()))
            else:
                self.begin(200, {"Content-Type": reply.headers["content-type"]})
                self.wfile.write(reply.read())

    def begin(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *arguments):
        pass
