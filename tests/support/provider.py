"""A model server on loopback that says what a test tells it to."""

import json
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread


@dataclass
class Said:
    """A dict is sent as JSON, and bytes as they are. Any other body streams events or lines."""

    body: object
    status: int = 200
    headers: dict = field(default_factory=dict)


def completion(content, usage=(10, 2), finish="stop", logprobs=None, **message):
    message = {"role": "assistant", "content": content, **message}
    choice = {"message": message, "finish_reason": finish, "logprobs": {"content": logprobs}}
    return {"choices": [choice], "usage": usage and used(*usage)}


def chunk(content=None, finish=None, **more):
    return {"choices": [{"delta": {"content": content}, "finish_reason": finish}], **more}


def used(read, written):
    return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}


def refused(status, headers=(), **error):
    return Said({"error": {"message": "no"} | error}, status, dict(headers))


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        sent = self.rfile.read(int(self.headers["Content-Length"]))
        end = int(self.headers.get("Inference-Header-Content-Length", len(sent)))
        body, self.server.raw = json.loads(sent[:end]), sent[end:]
        self.server.bodies.append(body)
        self.server.last = self.path, self.headers
        self._say(self.server.respond(body))

    def do_GET(self):
        self._say(Said({}, 200 if self.path in self.server.pages else 404))

    def _say(self, said):
        said = said if isinstance(said, Said) else Said(said)
        whole = isinstance(said.body, dict | bytes)
        with suppress(ConnectionError):
            self.send_response(said.status)
            kind = "application/json" if whole else "text/event-stream"
            for header in ({"Content-Type": kind} | said.headers).items():
                self.send_header(*header)
            self.end_headers()
            if isinstance(said.body, bytes):
                self.wfile.write(said.body)
                return
            for item in [json.dumps(said.body)] if whole else said.body:
                line = (
                    item
                    if isinstance(item, str)
                    else f"data: {json.dumps(item, ensure_ascii=False)}"
                )
                self.wfile.write(f"{line}\n\n".encode())

    def log_message(self, *arguments):
        pass


class Provider(ThreadingHTTPServer):
    request_queue_size = 512

    def __init__(self, port):
        super().__init__(("127.0.0.1", port), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.says()

    def does(self, respond):
        self.respond, self.bodies = respond, []
        self.pages = set()  # the paths that answer a GET

    def says(self, *replies):
        """These in turn, and then the last for ever."""
        self.does(lambda body: replies[min(len(self.bodies), len(replies)) - 1])


@contextmanager
def providing(port=0):
    with Provider(port) as provider:
        Thread(target=provider.serve_forever, args=[0.01], daemon=True).start()
        yield provider
        provider.shutdown()
