"""What `serve`, `add` and `status` decide and show."""

from argparse import Namespace

import pytest

from servers import free_ports
from tsvllm.cli import main
from tsvllm.commands import status as report
from tsvllm.config import Config
from tsvllm.controller.models.status import KeyUsage, ModelStatus, ReplicaStatus, ServerStatus
from tsvllm.deploy import arguments, conflicts
from tsvllm.errors import ConfigError, RequestError, anthropic_body
from tsvllm.protocol import State


def config(*names, **fields):
    return Config({"model": "m", "served_model_name": list(names)}, **fields)


@pytest.mark.parametrize("name", ["org-a", "org/a", "tuned", "terse"])
def test_no_name_of_another_model_can_be_taken(name):
    other = config("org/a", adapters={"tuned": "x"}, presets={"terse": {}})
    with pytest.raises(ConfigError, match=f"two models are named '{name}'"):
        conflicts.check([other, config("new", name)], 0)


def test_max_loaded_must_leave_a_slot_for_the_models_on_demand():
    configs = [config("b", on_demand=True), config("c", on_demand=True)]
    conflicts.check([config("a", on_demand=True), *configs], 1)
    conflicts.check([config("a"), *configs], 2)
    with pytest.raises(ConfigError, match="need at least 2"):
        conflicts.check([config("a"), *configs], 1)


def test_a_flag_of_zero_counts_and_follows_the_rules_of_a_servers_file():
    given = Namespace(batch_quota_gb=0.0, on_demand=False, ray="", extra_files=[])
    assert arguments.own_flags(given) == {"batch_quota_gb": 0}
    for name, value in (("max_loaded", 0), ("batch_quota_gb", -1.0)):
        with pytest.raises(ConfigError, match=f"'{name}' cannot be {value}"):
            arguments.own_flags(Namespace(**{name: value}))


def test_the_table_fits_and_shows_who_waits_all_names_and_no_control_character():
    replica = ReplicaStatus(State.READY, 1, open=100, queued=91, shares={"gpu0": 0.9})
    replica.memory_bytes, replica.cache_hit_rate = 3 << 29, 0.875
    replica.last_fault = "bad\x1b[2J\nnews"
    names = ["org/a", "alias", "tuned"]
    model = ModelStatus("a", "1.0", True, State.READY, False, names, ["tuned"], [], 100, [replica])
    text = report.as_text(ServerStatus(True, 0, [model], [KeyUsage("ann", "org/a", 12, 3, 45)]))
    assert text.splitlines() == [
        "MODEL  STATE  DEVICE  MEMORY   RUNNING  WAITING  CACHED  IDLE",
        "org/a  ready  gpu0    1.5 GiB  9        91       88%     -",
        "",
        "Other names of org/a: alias",
        "Adapters of org/a: tuned",
        "Last fault of org/a: bad [2J news",
        "",
        "KEY  MODEL  PROMPT TOKENS  CACHED  OUTPUT",
        "ann  org/a  12             3       45",
    ]


def test_requests_that_have_lost_their_engine_count_as_waiting():
    assert ReplicaStatus(State.REBUILDING, 1, open=3, running=3).running_and_waiting == (0, 3)


def test_with_no_server_the_error_names_the_users_port(capsys):
    assert main(["status", "--port", str(port := free_ports())]) == 1
    assert f"no tsvllm server answers for port {port}:" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("status", "kind"),
    [(429, "rate_limit_error"), (503, "overloaded_error"), (400, "invalid_request_error")],
)
def test_anthropics_errors_have_anthropics_names(status, kind):
    assert anthropic_body(RequestError("No.", status))["error"]["type"] == kind
