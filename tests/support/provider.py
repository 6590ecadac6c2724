"""A provider of models that notes all it is sent, and replies as the test has scripted."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace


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


class Provider(ThreadingHTTPServer):
    """`script(handler)` answers each request, and `seen` lists them."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.seen = []

    def will(self, action, *arguments, **options):
        """From now on it answers with this method of the handler."""
        self.seen.clear()
        self.script = lambda handler: getattr(handler, action)(*arguments, **options)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
