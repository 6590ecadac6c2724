"""A provider of models that notes all it is sent, and replies as the test has scripted."""

import json
from http.server import BaseHTTPRequestHandler
from types import SimpleNamespace

from mock_server import MockServer


def event(data):
    return f"data: {json.dumps(data, ensure_ascii=False)}\r\n\r\n".encode()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_POST(self):
        text = self.rfile.read(int(self.headers.get("content-length", 0)))
        headers = {name.lower(): value for name, value in self.headers.items()}
        self.seen = SimpleNamespace(
            path=self.path, headers=headers, body=json.loads(text or "{}"), was_hung_up_on=False
        )
        self.server.seen.append(self.seen)
        self.server.script(self)

    do_GET = do_POST

    def reply(self, data, status=200, headers=()):
        body = data if isinstance(data, bytes) else json.dumps(data).encode()
        self.send_response(status)
        for name, value in {"content-length": len(body), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def stream(self, *events, then="end"):
        """`then` is "end", "wait" for the caller to hang up, or an Event that cuts it off."""
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.send_header("transfer-encoding", "chunked")
        self.end_headers()
        for each in (*events, b"") if then == "end" else events:
            data = each if isinstance(each, bytes) else event(each)
            self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))
        self.close_connection = then != "end"
        if then == "wait":
            self.wait()
        elif then != "end":
            then.wait()

    def wait(self):
        self.seen.was_hung_up_on = self.close_connection = self.rfile.read(1) == b""


class Provider(MockServer):
    """`script(handler)` answers each request, and `seen` lists them."""

    def __init__(self):
        super().__init__(_Handler)
        self.seen = []

    def will(self, action, *arguments, **options):
        """From now on it answers with this method of the handler."""
        self.seen.clear()
        self.script = lambda handler: getattr(handler, action)(*arguments, **options)
