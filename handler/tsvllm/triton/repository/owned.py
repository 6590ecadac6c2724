"""Writes an export so that it never replaces or removes a file that it did not make.

A manifest in the model's folder has the hash of each file written. A file that is not in it, or
has been edited since, belongs to the user.
"""

import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath

from tsvllm.errors import ConfigError

MANIFEST = ".tsvllm-export.json"
FORMAT_VERSION = 1


def write_owned(root: Path, name: str, texts: Mapping[str, str]) -> None:
    """Replaces the export `name` with `texts`, given by path under `root`, or changes nothing."""
    manifest, files = f"{name}/{MANIFEST}", {path: text.encode() for path, text in texts.items()}
    before = _read_manifest(root / manifest)
    for file in map(PurePosixPath, (manifest, *files, *before)):
        for each in (file, *file.parents[:-1]):
            if (root / each).is_symlink():
                raise _refusal(root / each, "is a link")
    for model in _models(files) - _models(before):
        if (root / model).exists() and any((root / model).iterdir()):
            raise _refusal(root / model, "exists, and is not from an earlier export of this model")
    for path in dict.fromkeys((*files, *before)):
        if (root / path).exists():
            content = (root / path).read_bytes()
            if content != files.get(path) and _hash(content) != before.get(path):
                problem = "was edited after the export" if path in before else "is not ours"
                raise _refusal(root / path, problem)
    hashes = {path: _hash(content) for path, content in files.items()}
    record = json.dumps({"format_version": FORMAT_VERSION, "files": hashes}, indent=2) + "\n"
    for path, content in {**files, manifest: record.encode()}.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_bytes(content)
    # If the last export had another form, Triton would load its files as a second engine.
    for path in before.keys() - files.keys():
        _remove(root, path)


def _refusal(path: Path, problem: str) -> ConfigError:
    return ConfigError(f"{path} {problem}. Move it away, or choose another folder or --name.")


def _models(files: Mapping[str, object]) -> set[str]:
    return {PurePosixPath(path).parts[0] for path in files}


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _read_manifest(path: Path) -> dict[str, str]:
    if not path.exists():
        return {}
    with suppress(ValueError, LookupError, TypeError, AttributeError):
        record = json.loads(path.read_bytes())
        if record["format_version"] != FORMAT_VERSION:
            raise _refusal(path, f"has format_version {record['format_version']}, not 1")
        paths = [PurePosixPath(file) for file in record["files"].keys()]  # noqa: SIM118
        if all(len(p.parts) > 1 and not p.is_absolute() and ".." not in p.parts for p in paths):
            return record["files"]
    raise _refusal(path, "is damaged")


def _remove(root: Path, path: str) -> None:
    file = root / path
    file.unlink(missing_ok=True)
    cache = file.parent / "__pycache__"
    if file.suffix == ".py" and cache.is_dir() and not cache.is_symlink():
        for compiled in cache.glob(f"{file.stem}.*.pyc"):
            compiled.unlink()
    for folder in (cache, *(root / parent for parent in PurePosixPath(path).parents[:-1])):
        with suppress(OSError):
            folder.rmdir()
