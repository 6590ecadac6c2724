"""The longest pause in a stream while one huge request is served."""

import json
import subprocess
import time

from common import run

from servers import endless

TURN = {"role": "user", "content": "a"}
HUGE = {
    "nothing unusual": ("/v1/completions", {"prompt": "a"}),
    "a 60 MB string": ("/v1/completions", {"prompt": "a", "user": "QUJD" * 15_000_000}),
    "a 60 MB prompt": ("/v1/completions", {"prompt": "word " * 12_000_000}),
    "a million token ids": ("/v1/completions", {"prompt": [5] * 1_000_000}),
    "a million wrong values": ("/v1/completions", {"prompt": [5, *[None] * 1_000_000]}),
    "19,000 messages": ("/v1/chat/completions", {"messages": [TURN] * 19_000}),
    "19,000 wrong messages": ("/v1/chat/completions", {"messages": [{"role": 1}] * 19_000}),
    "1,000 prompts": ("/v1/completions", {"prompt": ["a"] * 1000}),
    "1 MB to tokenize": ("/tokenize", {"prompt": "word " * 209_000}),
    "3 MB to tokenize": ("/tokenize", {"prompt": "word " * 600_000}),
    "131,072 ids to detokenize": ("/detokenize", {"tokens": [500] * 131_072}),
    "a million ids to detokenize": ("/detokenize", {"tokens": [500] * 1_000_000}),
}


def longest_pause(server, path, file):
    """curl sends it, so that this process only reads the stream."""
    curl = ["curl", "-so/dev/null", "-w%{http_code}", server.url + path, "--data-binary"]
    with server.stream("/v1/completions", endless()) as stream:
        pieces = stream.iter_bytes()
        next(pieces)
        sender = subprocess.Popen([*curl, f"@{file}"], stdout=subprocess.PIPE, text=True)
        longest, last = 0, time.monotonic()
        for _ in pieces:
            longest, last = max(longest, time.monotonic() - last), time.monotonic()
            if sender.poll() is not None:
                break
    return sender.communicate()[0], longest


def main(lab):
    server, file = lab.serve(), lab.folder / "body"
    for name, (path, body) in HUGE.items():
        file.write_text(json.dumps(body | {"max_tokens": 1, "temperature": 0}))
        status, pause_s = longest_pause(server, path, file)
        print(f"{name}: status {status}, longest pause {pause_s * 1000:.0f} ms", flush=True)


if __name__ == "__main__":
    run(main)
