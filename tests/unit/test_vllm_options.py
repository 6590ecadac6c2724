"""A config's options, as the installed vLLM's parser reads them."""

import pytest

from tsvllm.config import Config
from tsvllm.engine import vllm_args


def parsed(**options):
    return vllm_args._parser().parse_args(vllm_args.command_line(Config({"model": "m"} | options)))


@pytest.mark.parametrize("value", [True, False])
def test_no_switch_is_dropped_whichever_way_it_is_set(value):
    switches = {key: action for key, action in vllm_args._actions().items() if action.nargs == 0}
    assert len(switches) > 100
    for key, action in switches.items():
        by_flag = getattr(vllm_args._parser().parse_args(["--" + key]), action.dest)
        assert bool(getattr(parsed(**{key: value}), action.dest)) is (by_flag == value), key


def test_off_is_said_outright_where_the_default_depends_on_the_model():
    assert parsed().enable_prefix_caching is None
    assert parsed(enable_prefix_caching=False).enable_prefix_caching is False
    assert parsed(no_enable_prefix_caching=False).enable_prefix_caching is True
