"""Compiles the plugin. The wheel's build runs this file alone, so it imports nothing of ours."""

import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

JAR_NAME = "tsvllm-plugin.jar"
SOURCES = Path(__file__).parent / "java"
# Where `tsvllm java --install` puts a JDK.
OWN_JAVA = Path(sys.prefix, "share", "tsvllm-java")
ERROR_TYPES = "tsvllm/error_types.json"
_SERVICE = "META-INF/services/org.pytorch.serve.servingsdk.ModelServerEndpoint"


def java_tool(name: str) -> str | None:
    """`java` or `javac`: our own, else JAVA_HOME's, else the one on PATH."""
    homes = [OWN_JAVA / "lib" / "jvm", os.environ.get("JAVA_HOME")]
    folders = [str(Path(home, "bin")) for home in homes if home]
    return shutil.which(name, path=os.pathsep.join([*folders, os.environ.get("PATH", "")]))


def torchserve_home() -> Path:
    """The folder that holds the `ts` package."""
    spec = importlib.util.find_spec("ts")
    if spec is None or spec.origin is None:
        raise RuntimeError("torchserve is not installed")
    return Path(spec.origin).resolve().parent.parent


def server_jar() -> Path:
    return torchserve_home() / "ts" / "frontend" / "model-server.jar"


def javac_options(classes: str | Path) -> list[str]:
    return ["--release", "11", "-proc:none", "-cp", str(server_jar()), "-d", str(classes)]


def build_jar(javac: str, jar: Path) -> None:
    with tempfile.TemporaryDirectory() as classes:
        sources = sorted(map(str, SOURCES.rglob("*.java")))
        result = subprocess.run(
            [javac, *javac_options(classes), *sources], capture_output=True, text=True, check=False
        )
        if result.returncode:
            raise RuntimeError(f"the plugin did not compile:\n{result.stderr}")
        with zipfile.ZipFile(jar, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr(_SERVICE, "tsvllm.torchserve.Plugin\n")
            archive.write(SOURCES / ERROR_TYPES, ERROR_TYPES)
            for file in sorted(Path(classes).rglob("*.class")):
                archive.write(file, file.relative_to(classes))
