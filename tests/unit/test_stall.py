from types import SimpleNamespace

from tsvllm.engine import build as engine


def test_the_time_that_a_load_took_is_no_stall(monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: now)
    monkeypatch.setattr(engine, "time", clock)
    now = 0
    service = engine.Service()
    busy = SimpleNamespace(has_unfinished_requests=lambda: True)
    service.engine = SimpleNamespace(errored=False, output_processor=busy)
    now = 1000
    assert service.fault(300) is None
    now = 1301
    assert "no progress" in service.fault(300)
