"""Prints the most likely ImageNet classes of an image, each with its logit."""

import argparse
import sys
from pathlib import Path

import numpy as np
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException


def infer(url: str, model: str, files: list[bytes], top: int = 0) -> np.ndarray:
    """The logits of each file or, with `top`, that many texts of the form logit:index:label."""
    image = triton.InferInput("image", [len(files), 1], "BYTES")
    image.set_data_from_numpy(np.array([[file] for file in files], dtype=object))
    logits = triton.InferRequestedOutput("logits", class_count=top)
    with triton.InferenceServerClient(url) as client:
        return client.infer(model, [image], outputs=[logits]).as_numpy("logits")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", type=Path)
    parser.add_argument("--model", choices=["vit", "vit_ensemble"], default="vit")
    parser.add_argument("--url", default="127.0.0.1:8000")
    args = parser.parse_args()
    try:
        (classes,) = infer(args.url, args.model, [args.image.read_bytes()], top=5)
    except (OSError, InferenceServerException) as error:
        sys.exit(f"client.py: {error}")
    for entry in classes:
        logit, _, label = entry.decode().split(":", 2)
        print(f"{float(logit):6.2f}  {label}")
