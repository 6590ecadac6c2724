"""What a remote model adds to a first token, for a key with a budget.

A mock provider answers at once. Each request goes to it directly, and then through tsvllm.
"""

import http.client
import json
import statistics
import time

from common import CHAT, run

from provider import Provider
from teams import add_key
from tsvllm.config import load_config

BODY = {"model": "big", "stream": True, "messages": [{"role": "user", "content": "word " * 800}]}


def main(lab, requests=1000):
    def first_token_ms(connection):
        began = time.monotonic()
        connection.request("POST", CHAT, json.dumps(BODY).encode(), headers)
        reply = connection.getresponse()
        assert b"Hi" in reply.readline()
        seconds = time.monotonic() - began
        reply.read()
        return 1000 * seconds

    key = add_key(keys := lab.folder / "keys.yaml", "ann", "--tokens-per-day", 10**9)
    headers, provider = {"authorization": f"Bearer {key}"}, lab.enter_context(Provider())
    provider.will("stream", {"choices": [{"delta": {"content": "Hi"}}]}, b"data: [DONE]\n\n")
    file = lab.folder / "big.yaml"
    file.write_text(json.dumps({"handler": {"remote": {"name": "big", "url": provider.url}}}))
    server = lab.serve(load_config(file), flags=["--keys", keys])
    ways = [http.client.HTTPConnection("127.0.0.1", x) for x in (provider.server_port, server.port)]
    times = [list(map(first_token_ms, ways)) for _ in range(requests)]
    direct, relayed = map(statistics.median, zip(*times, strict=True))
    print(f"the median first token: {direct:.2f} ms directly, {relayed:.2f} ms through tsvllm")


if __name__ == "__main__":
    run(main)
