"""A client written for Triton's vLLM backend: `generate_client.py URL MODEL` prints its replies.

What may differ between two runs is left out: where a stream is cut, and the model's name.
"""

import json
import sys

import httpx
import tritonclient.http as triton

EXTRAS = ("finish_reason", "num_input_tokens", "num_output_tokens")
ASK_EXTRAS = {f"return_{name}": True for name in EXTRAS}
KOREAN = "안녕하세요, 세계! 😀👨‍👩‍👧 끝"


def sampling(**parameters):
    return {"sampling_parameters": json.dumps(parameters)}


def post(url, model, action, body):
    return httpx.post(f"{url}/v2/models/{model}/{action}", json=body, timeout=120)


def generate(url, model, body):
    reply = post(url, model, "generate", body)
    assert (reply.status_code, reply.headers["content-type"]) == (200, "application/json"), (
        reply.text
    )
    return reply.json()


def events(url, model, body):
    reply = post(url, model, "generate_stream", body)
    assert reply.status_code == 200, reply.text
    assert reply.headers["content-type"] == "text/event-stream; charset=utf-8"
    *parts, end = reply.text.split("\n\n")
    assert end == ""
    assert all(part.startswith("data: ") for part in parts)
    return [json.loads(part.removeprefix("data: ")) for part in parts]


def joined(parts):
    """A stream's events as the one reply that they add up to."""

    def total(values):
        if isinstance(values[0], list):
            return [total(column) for column in zip(*values, strict=True)]
        return "".join(values) if isinstance(values[0], str) else sum(values)

    deltas = [name for name in ("text_output", "num_output_tokens") if name in parts[-1]]
    return parts[-1] | {name: total([part[name] for part in parts]) for name in deltas}


def comparable(reply):
    """Triton adds sequence_* fields to an ensemble's replies."""
    return {k: v for k, v in reply.items() if k != "model_name" and not k.startswith("sequence_")}


def replies(url, model):
    with triton.InferenceServerClient(url.removeprefix("http://")) as client:
        metadata = client.get_model_metadata(model, "1")
        found = {
            "live": client.is_server_live(),
            "ready": [client.is_server_ready(), client.is_model_ready(model)],
            "versions ready": [client.is_model_ready(model, version) for version in "12"],
            "absent model ready": client.is_model_ready("absent"),
            "server metadata": sorted(client.get_server_metadata()),
            "metadata": {key: metadata[key] for key in ("versions", "inputs", "outputs")},
            "max_batch_size": client.get_model_config(model)["max_batch_size"],
        }
    prompt = {"text_input": "The capital of France is", **ASK_EXTRAS}
    chat = {"messages": json.dumps([{"role": "user", "content": "Name a colour."}])}
    bodies = {
        "plain": prompt | {"id": "42", "parameters": {"temperature": 0, "max_tokens": 12}},
        "strings": prompt | sampling(temperature="0", max_tokens="5"),
        "stop": prompt | sampling(temperature=0, max_tokens=40, stop=["zzzzzz", "e "]),
        "two": prompt | sampling(n=2, seed=7, max_tokens=6),
        "chat": chat | sampling(temperature=0),
        "korean": prompt
        | sampling(
            temperature=0, max_tokens=99, structured_outputs=json.dumps({"choice": [KOREAN]})
        ),
    }
    for name, body in bodies.items():
        found[name] = comparable(generate(url, model, body))
        found[f"{name}, streamed"] = comparable(joined(events(url, model, body | {"stream": True})))
    found["one event"] = [comparable(event) for event in events(url, model, bodies["plain"])]
    refused = post(url, model, "generate", prompt | {"temprature": 0})
    found["error"] = [refused.status_code, refused.json()["error"].split("', ")[-1]]
    return found


if __name__ == "__main__":
    print(json.dumps(replies(*sys.argv[1:]), indent=1, ensure_ascii=False))
