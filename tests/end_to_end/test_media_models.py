"""Images and audio on real weights, behind one URL, each beside its own `vllm serve`."""

import base64
import io
import math
import struct
import wave

import pytest
from PIL import Image

from parity import beside_peers
from servers import AUDIO, write_config


@pytest.fixture(scope="module")
def configs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("media")
    vision = {"max_model_len": 1024, "allowed_media_domains": "localhost"}
    vision |= {"mm_processor_kwargs": {"size": {"longest_edge": 512}}, "skip_mm_profiling": True}
    return {
        "vision": write_config(
            folder / "v.yaml", "HuggingFaceTB/SmolVLM-256M-Instruct", "vision", **vision
        ),
        "speech": write_config(folder / "s.yaml", "openai/whisper-tiny", "speech"),
    }


@pytest.fixture(scope="module")
def same(configs, tmp_path_factory):
    with beside_peers(tmp_path_factory.mktemp("servers"), configs, env=AUDIO) as same:
        yield same


@pytest.fixture
def ours(same):
    return same.ours


def red_square():
    picture = io.BytesIO()
    Image.new("RGB", (64, 64), "red").save(picture, "PNG")
    return base64.b64encode(picture.getvalue()).decode()


def about(image_url):
    content = [{"type": "image_url", "image_url": {"url": image_url}}]
    content += [{"type": "text", "text": "What colour is this?"}]
    messages = [{"role": "user", "content": content}]
    return {"model": "vision", "messages": messages, "max_tokens": 8, "temperature": 0}


def test_an_image_in_chat(same):
    body = about(f"data:image/png;base64,{red_square()}")
    reply = same("vision", "/v1/chat/completions", body)
    assert "red" in reply["choices"][0]["message"]["content"].lower()


def test_an_image_on_tritons_route(ours):
    def generate(**body):
        body |= {"temperature": 0, "max_tokens": 6}
        return ours.post("/v2/models/vision/generate", body).json()

    prompt = "<|im_start|>User:<image>What colour is this?<end_of_utterance>\nAssistant:"
    assert " red" in generate(text_input=prompt, image=red_square())["text_output"]
    assert "placeholder" in generate(text_input="Once", image=red_square())["error"]
    assert "image[0]" in generate(text_input=prompt, image="AAAA")["error"]


def test_media_is_fetched_only_from_allowed_domains(ours, website):
    url, visits = website
    assert ours.post("/v1/chat/completions", about(f"{url}/a.png")).status_code == 400
    assert not visits
    ours.post("/v1/chat/completions", about(f"{url}/b.png".replace("127.0.0.1", "localhost")))
    assert set(visits) == {"/b.png"}


def test_audio_transcription(same):
    sound = io.BytesIO()
    with wave.open(sound, "wb") as file:
        file.setparams((1, 2, 16000, 0, "NONE", ""))
        file.writeframes(
            b"".join(struct.pack("<h", int(9000 * math.sin(t / 6))) for t in range(16000))
        )
    form = {"model": "speech", "language": "en", "temperature": "0", "max_completion_tokens": "8"}
    upload = {"file": ("tone.wav", sound.getvalue(), "audio/wav")}
    assert same("speech", "/v1/audio/transcriptions", data=form, files=upload)["text"]
