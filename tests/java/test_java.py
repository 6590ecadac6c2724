"""Runs each `*Test.java` in this folder with the JUnit 4 that TorchServe's jar happens to hold."""

import subprocess
from pathlib import Path

import pytest

from tsvllm.frontend import jar

HERE = Path(__file__).parent
CLASSES = [".".join(f.relative_to(HERE).with_suffix("").parts) for f in HERE.rglob("*Test.java")]
QUICK_START = ["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC"]


def run(tool, *words):
    result = subprocess.run([jar.java_tool(tool), *words], capture_output=True, check=False)
    assert result.returncode == 0, (result.stdout + result.stderr).decode()


@pytest.fixture(scope="session")
def class_path(tmp_path_factory):
    """Warnings fail here and not in a user's build, where a newer JDK may have new ones."""
    classes = tmp_path_factory.mktemp("classes")
    options = [*jar.javac_options(classes), "-Xlint:all", "-Werror"]
    options += [f"-J{flag}" for flag in QUICK_START]
    run("javac", *options, *jar.SOURCES.rglob("*.java"), *HERE.rglob("*.java"))
    return f"{classes}:{jar.SOURCES}:{jar.server_jar()}"


@pytest.mark.parametrize("name", sorted(CLASSES))
def test_java(class_path, name):
    log = f"-Dlog4j.configurationFile={HERE / 'log4j2.xml'}"
    run("java", *QUICK_START, log, "-cp", class_path, "org.junit.runner.JUnitCore", name)
