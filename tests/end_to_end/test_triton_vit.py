"""examples/triton_vit on a real Triton, against Transformers."""

import io
import runpy
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image
from tritonclient.utils import InferenceServerException

from servers import ROOT
from triton_server import TRITON_VENV, Triton

EXAMPLE = ROOT / "examples/triton_vit"
MODEL = "google/vit-base-patch16-224"
both_forms = pytest.mark.parametrize("form", ["vit", "vit_ensemble"])
infer = runpy.run_path(str(EXAMPLE / "client.py"))["infer"]


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vit")
    build = [TRITON_VENV / "bin/python", EXAMPLE / "build.py", folder / "repository"]
    subprocess.run([*build, "--backend-directory", folder], check=True)
    with Triton(folder) as triton:
        yield triton.wait_ready().url.removeprefix("http://")
    (folder / "repository/vit_onnx/1/model.onnx").unlink()  # 350 MB, and pytest keeps old runs


@pytest.fixture(scope="module")
def files():
    noise = np.random.default_rng(0).integers(0, 256, (90, 301, 4), dtype=np.uint8)
    images = [
        (Image.effect_mandelbrot((640, 480), (-2, -1.2, 1, 1.2), 50), "PNG"),
        (Image.fromarray(noise), "PNG"),
        (Image.fromarray(noise[:9, :12, :3]).resize((500, 375)), "JPEG"),
    ]
    buffers = [io.BytesIO() for _ in images]
    for (image, kind), buffer in zip(images, buffers, strict=True):
        image.save(buffer, kind)
    return [buffer.getvalue() for buffer in buffers]


@pytest.fixture(scope="module")
def reference(files):
    """Transformers' logits, and its names for the classes."""
    from transformers import AutoModelForImageClassification, ViTImageProcessorPil

    model = AutoModelForImageClassification.from_pretrained(MODEL)
    images = [Image.open(io.BytesIO(file)).convert("RGB") for file in files]
    pixels = ViTImageProcessorPil.from_pretrained(MODEL)(images, return_tensors="pt")
    return model(**pixels).logits.detach().numpy(), model.config.id2label


@both_forms
def test_logits_match_transformers(address, files, reference, form):
    np.testing.assert_allclose(infer(address, form, files), reference[0], rtol=0, atol=1e-3)


@both_forms
def test_the_client_prints_the_likeliest_labels(address, files, reference, form, tmp_path):
    (tmp_path / "a.png").write_bytes(files[0])
    command = [sys.executable, EXAMPLE / "client.py", tmp_path / "a.png", "--url", address]
    lines = subprocess.check_output([*command, "--model", form], text=True).splitlines()
    logits, labels = reference
    assert [line[8:] for line in lines] == [labels[i] for i in np.argsort(-logits[0])[:5]]


@both_forms
def test_a_file_that_is_no_image_is_refused(address, form):
    with pytest.raises(InferenceServerException, match="input 'image' is not an image file"):
        infer(address, form, [b"hello"])
