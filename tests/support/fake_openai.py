"""An OpenAI server with no model, which records what it is asked and misbehaves when told."""

import json
import threading
from http.server import BaseHTTPRequestHandler

from mock_server import MockServer


def event(data) -> bytes:
    return b"data: " + json.dumps(data, separators=(",", ":")).encode() + b"\n\n"


def token(text="x", finish_reason=None) -> bytes:
    return event({"choices": [{"text": text, "finish_reason": finish_reason}], "usage": None})


def usage(tokens, cached=0) -> bytes:
    counts = {"prompt_tokens": 7, "completion_tokens": tokens}
    counts["prompt_tokens_details"] = {"cached_tokens": cached}
    return event({"choices": [], "usage": counts})


DONE = b"data: [DONE]\n\n"


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def reply(self, status, data):
        body = json.dumps(data).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def stream(self, *events, whole=True):
        self.send_response(200)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        for data in (*events, b"") if whole else events:
            self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))
        self.close_connection = not whole

    def answer(self, body):
        tokens = body.get("max_tokens") or body["max_completion_tokens"]
        self.stream(*[token()] * tokens, usage(tokens), DONE)

    def do_GET(self):
        if self.server.key and self.headers["Authorization"] != f"Bearer {self.server.key}":
            self.reply(401, {"error": {"message": "wrong key"}})
        elif self.path == "/v1/models":
            self.reply(200, {"data": [{"id": "fake", "max_model_len": self.server.max_model_len}]})
        elif self.path == "/metrics":
            counters = self.server.metrics().items()
            self.stream(*(f"vllm:{name}_total {value}\n".encode() for name, value in counters))
        else:
            self.reply(404, {})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path == "/tokenize":
            count = {"count": len(body["prompt"].split())}
            self.reply(*(200, count) if self.server.max_model_len else (404, {}))
            return
        with self.server.lock:
            self.server.requests.append(body | {"path": self.path, "peer": self.client_address})
            self.server.order.append(self.server.url)
            number = len(self.server.requests)
        self.server.behave(self, body, number)


class FakeOpenAI(MockServer):
    """`behave(handler, body, number)` answers each request; the first has the number 1."""

    request_queue_size = 128
    max_model_len = None  # if it is set, /tokenize counts words

    def metrics(self):
        return {}

    def __init__(self, behave=None, key=None, order=None):
        super().__init__(_Handler)
        self.behave = behave or (lambda handler, body, _: handler.answer(body))
        self.key = key
        self.order = [] if order is None else order
        self.requests = []
        self.lock = threading.Lock()
