"""Keeps secrets out of packages and exports, which people copy, share and put into images.

A secret's value becomes `${secret VARIABLE FILE}`. When the config is loaded, the value comes from
that file, which only its owner can read. On another machine it comes from the variable.
"""

import hashlib
import json
import os
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from tsvllm.config.schema import Config
from tsvllm.errors import ConfigError, KeyPath
from tsvllm.redaction import map_secrets

_REFERENCE = re.compile(r"\$\{secret (\w+) ?(.*)\}", re.DOTALL)
HUB_VARIABLE = "HF_TOKEN"


def state_home() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state") / "tsvllm"


def file_for(package: Path, folder: Path) -> Path:
    """Each package has one file of secrets, which is replaced when the package is."""
    digest = hashlib.sha256(os.fsencode(package.resolve())).hexdigest()
    return folder.absolute() / "secrets" / f"{digest[:32]}.json"


def set_aside(config: Config, file: Path | None) -> tuple[Config, list[str]]:
    """Moves the secrets to `file`. Returns the config with references, and their variables."""
    secrets: dict[str, Any] = {}

    def refer(at: KeyPath, value: Any) -> str:
        variable = re.sub(r"[^A-Z0-9]", "_", "_".join(("tsvllm", *at)).upper())
        variable = HUB_VARIABLE if at == ("hf_token",) else variable
        while variable in secrets:
            variable += "_"
        secrets[variable] = value
        return f"${{secret {variable} {file or ''}}}"

    engine, custom = map_secrets(config.engine, refer), map_secrets(config.custom, refer, "custom")
    if secrets and file:
        file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        file.write_text(json.dumps(secrets))
    return replace(config, engine=engine, custom=custom), list(secrets)


def advice(variables: list[str]) -> list[str]:
    said = f"the secrets are not in it; for another machine or user, set {', '.join(variables)}"
    return [said] if variables else []


def fill_in(config: Config) -> Config:
    engine = {key: value for key, value in _filled(config.engine).items() if value is not None}
    return replace(config, engine=engine, custom=_filled(config.custom))


def _filled(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _filled(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_filled, value))
    if not (isinstance(value, str) and (match := _REFERENCE.fullmatch(value))):
        return value
    variable, file = match.groups()
    with suppress(OSError, ValueError, KeyError):
        return json.loads(Path(file).read_bytes())[variable]
    if variable == HUB_VARIABLE:
        return None  # the hub's library reads that variable, or a login, by itself
    if variable not in os.environ:
        raise ConfigError(f"a secret was left out of this package; set the variable {variable}")
    return os.environ[variable]
