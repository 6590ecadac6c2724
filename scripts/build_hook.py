"""Puts the compiled front-end plugin into the wheel."""

import runpy
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class PluginJar(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":
            return  # a checkout builds the jar on first use
        jar = runpy.run_path(f"{self.root}/handler/tsvllm/frontend/jar.py")
        javac = jar["java_tool"]("javac")
        if javac is None:
            self.app.display_warning("No javac: this wheel will need a JDK on first use.")
            return
        self.folder = tempfile.TemporaryDirectory()
        built = Path(self.folder.name, jar["JAR_NAME"])
        jar["build_jar"](javac, built)
        build_data["force_include"][str(built)] = f"tsvllm/frontend/plugins/{built.name}"
