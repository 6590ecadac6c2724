"""Finds Java, installs it without root, and builds the plugin's jar when a checkout has none."""

import asyncio
import hashlib
import os
import re
import subprocess
from pathlib import Path

from tsvllm.errors import TsvllmError
from tsvllm.frontend import jar

_OLDEST = 11
_WITH_ROOT = "install a JDK, as with `sudo apt-get install -y openjdk-17-jdk-headless`"


def _missing(what: str) -> TsvllmError:
    return TsvllmError(f"{what}. Run `tsvllm java --install`, which needs no root, or {_WITH_ROOT}")


def find_java() -> str:
    if (java := jar.java_tool("java")) is None:
        raise _missing("TorchServe needs Java, and there is none")
    said = subprocess.run([java, "-version"], capture_output=True, text=True, check=False).stderr
    version = re.search(r'version "(?:1\.)?(\d+)', said)
    if not version or int(version[1]) < _OLDEST:
        raise _missing(f"TorchServe needs Java {_OLDEST} or newer, and {java} is not")
    return java


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "tsvllm")


def plugin_folder() -> Path:
    """A folder that holds the plugin's jar and nothing else."""
    shipped = jar.SOURCES.parent / "plugins"
    if (shipped / jar.JAR_NAME).exists():
        return shipped
    sources = b"".join(file.read_bytes() for file in sorted(jar.SOURCES.rglob("*.j*")))
    folder = cache_folder() / f"plugin-{hashlib.sha256(sources).hexdigest()[:16]}"
    if not (folder / jar.JAR_NAME).exists():
        if (javac := jar.java_tool("javac")) is None:
            raise _missing("Building the plugin from source needs a JDK, and there is no javac")
        folder.mkdir(parents=True, exist_ok=True)
        partial = folder / f"{os.getpid()}.partial"
        try:
            jar.build_jar(javac, partial)
        except RuntimeError as error:
            raise TsvllmError(str(error)) from None
        partial.replace(folder / jar.JAR_NAME)
    return folder


def install_java() -> None:
    """Puts conda-forge's OpenJDK 17 inside this Python environment."""
    try:
        import rattler
    except ImportError:
        problem = "that needs the `java` extra (pip install py-rattler)"
        raise TsvllmError(f"{problem}. With root, {_WITH_ROOT}") from None

    async def install() -> None:
        machine = rattler.VirtualPackage.detect()
        records = await rattler.solve(["conda-forge"], ["openjdk=17"], virtual_packages=machine)
        await rattler.install(
            records, jar.OWN_JAVA, execute_link_scripts=False, show_progress=False
        )

    try:
        asyncio.run(install())
    except Exception as error:
        raise TsvllmError(f"could not fetch Java: {error}. With root, {_WITH_ROOT}") from None
