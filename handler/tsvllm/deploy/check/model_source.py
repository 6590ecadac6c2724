"""Refuses a model that is certain not to load, before any other model is evicted for it."""

import os
from difflib import get_close_matches
from pathlib import Path
from urllib.parse import quote

from tsvllm.config import ENGINE, Config
from tsvllm.deploy.check import model_folder

_HUB_TIMEOUT_S = 5
# With either of these, vLLM does not look for the name on the Hugging Face hub.
_OTHER_SOURCES = ("VLLM_USE_MODELSCOPE", "VLLM_MODEL_REDIRECT_PATH")


def check_model(config: Config) -> bool:
    """Raises ConfigError. It asks the hub once about a model that is neither local nor cached.

    Returns False if the hub gave no answer. That is no error, since it may be back by the load.
    """
    if config.remote:
        config.remote_key()
        return True
    model_folder.check_files(config)
    name = config.engine["model"]
    if not is_hub_id(config) or "hf_config_path" in config.engine or name in _cached_ids():
        return True
    try:
        problem = _problem(config, name)
    except Exception:
        return False
    if problem:
        raise config.error(f"{problem}. {_advice(config, name)}", *ENGINE, "model")
    return True


def is_hub_id(config: Config) -> bool:
    name = config.engine["model"]
    is_elsewhere = model_folder.is_remote(name) or any(map(os.environ.get, _OTHER_SOURCES))
    return not (is_elsewhere or config.find(name))


def _problem(config: Config, name: str) -> str | None:
    from huggingface_hub import errors, get_hf_file_metadata, hf_hub_url

    if ":" in name:
        return f"'{name}' looks like a name of Ollama's, and vLLM loads a hub id or a folder"
    revision, token = config.engine.get("revision"), config.engine.get("hf_token")
    not_here = f"'{name}' is not a folder in {config.folder}"
    try:
        url = hf_hub_url(name, "config.json", revision=revision)
        get_hf_file_metadata(url, token=token, timeout=_HUB_TIMEOUT_S)
    except errors.HFValidationError:
        return f"{not_here}, and no hub id is spelt that way"
    except errors.GatedRepoError:
        return f"'{name}' is gated: accept its terms on the hub, and set HF_TOKEN"
    except errors.RevisionNotFoundError:
        return f"the hub has no revision '{revision}' of '{name}'"
    except errors.RepositoryNotFoundError:
        return f"{not_here}, and the hub has no such model (a private one needs HF_TOKEN)"
    except errors.EntryNotFoundError:
        pass  # the model is there, in a format that has no config.json, such as Mistral's
    return None


def _cached_ids() -> set[str]:
    from huggingface_hub import constants

    snapshots = Path(constants.HF_HUB_CACHE).glob("models--*/snapshots/*")
    return {s.parents[1].name.removeprefix("models--").replace("--", "/") for s in snapshots}


def _advice(config: Config, name: str) -> str:
    """Names the most similar model on this machine, or else says where to look."""
    parent = Path(name).parent
    beside = [str(parent / f.parent.name) for f in (config.folder / parent).glob("*/config.json")]
    known = [*sorted(_cached_ids()), *beside]
    by_ending = {each.rpartition("/")[2].lower(): each for each in known}
    ending = name.rpartition("/")[2].replace(":", "-")
    if match := get_close_matches(ending.lower(), by_ending, n=1, cutoff=0.65):
        return f"The nearest model on this machine is '{by_ending[match[0]]}'."
    return f"Look for it at https://huggingface.co/models?search={quote(ending)}"
