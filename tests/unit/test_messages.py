"""Python defines each message. The plugin must use no field or header that Python lacks."""

import re
from typing import get_type_hints

import pytest

from tsvllm import protocol
from tsvllm.controller.models import messages
from tsvllm.frontend import jar

JAVA = jar.SOURCES / "tsvllm"
# A field on the first level of a class that is neither a constant nor left out of the JSON.
FIELD = r"^{}(?!.*\b(?:static|transient)\b)(?:\w[\w<>,\[\] ]*) (\w+)(?: = .*)?;$"


def java_fields(file, nested=""):
    text = (JAVA / file).read_text()
    if nested:
        text = re.search(rf"class {nested}\b.*?\n    }}", text, re.DOTALL)[0]
    names = re.findall(FIELD.format(" " * (8 if nested else 4)), text, re.MULTILINE)
    return {re.sub("[A-Z]", lambda capital: "_" + capital[0].lower(), name) for name in names}


@pytest.mark.parametrize(
    ("python", "file", "nested"),
    [
        (messages.Table, "protocol/Table.java", ""),
        (messages.Listing, "protocol/Listing.java", ""),
        (messages.Call, "controller/Call.java", ""),
        (messages.Version, "controller/Call.java", "Version"),
        (messages.ControllerRequest, "controller/ControllerRequest.java", ""),
        (messages.Load, "workers/Load.java", ""),
        (protocol.Usage, "protocol/Message.java", "Usage"),
        (protocol.Fatal, "protocol/Message.java", "Fatal"),
    ],
)
def test_java_has_the_same_fields(python, file, nested):
    assert java_fields(file, nested) == get_type_hints(python).keys() - {"type"}


def test_java_writes_only_fields_that_a_row_has():
    assert (
        {"job", "is_final"} < java_fields("protocol/Row.java") < {*protocol.Row.__struct_fields__}
    )


def test_java_reads_only_fields_that_a_status_has():
    assert (
        set() < java_fields("protocol/Message.java", "Status") < {*get_type_hints(protocol.Status)}
    )


@pytest.mark.parametrize(
    ("python", "file"), [(messages.ModelReport, "Deployment"), (messages.WorkerReport, "Replica")]
)
def test_java_reports_every_field(python, file):
    written = re.findall(r'json\.put\(\s*"(\w+)"', (JAVA / f"workers/{file}.java").read_text())
    assert sorted(written) == sorted(python.__struct_fields__)


def test_java_has_the_same_headers():
    java = re.findall(r'String (\w+) = "(.*)"', (JAVA / "protocol/Header.java").read_text())
    assert dict(java) == {k: v for k, v in vars(protocol.Header).items() if k.isupper()}
