"""TorchServe's gRPC calls. Its wheel has no Python stubs, and the messages are small."""

import json

import grpc

from servers import PATIENCE_S

INFERENCE = "/org.pytorch.serve.grpc.inference.InferenceAPIsService"
MANAGEMENT = "/org.pytorch.serve.grpc.management.ManagementAPIsService"


def field(number, value):
    size, length = len(value), b""
    while size > 127:
        length, size = length + bytes([size & 127 | 128]), size >> 7
    return bytes([number << 3 | 2]) + length + bytes([size]) + value


def only_field(message):
    start = next((index for index in range(1, len(message)) if message[index] < 128), 0)
    return message[start + 1 :]


def _request(model, body):
    entry = field(1, b"data") + field(2, json.dumps(body).encode())
    return field(1, model.encode()) + field(3, entry)


def _metadata(key):
    return [("authorization", f"Bearer {key}")] if key else []


def call(port, method, message, key=None):
    with grpc.insecure_channel(f"127.0.0.1:{port}") as channel:
        return channel.unary_unary(method)(message, metadata=_metadata(key), timeout=PATIENCE_S)


def predict(port, model, body, key=None):
    return only_field(call(port, f"{INFERENCE}/Predictions", _request(model, body), key))


def stream(port, model, body, key=None):
    with grpc.insecure_channel(f"127.0.0.1:{port}") as channel:
        method = channel.unary_stream(f"{INFERENCE}/StreamPredictions")
        for message in method(_request(model, body), metadata=_metadata(key), timeout=PATIENCE_S):
            yield only_field(message)
