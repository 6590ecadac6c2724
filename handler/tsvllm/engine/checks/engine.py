"""Checks each new engine, before it is given any client's request."""

from collections.abc import Awaitable, Callable
from typing import Any

from tsvllm.engine.checks import trials
from tsvllm.engine.checks.passed import PassedChecks
from tsvllm.engine.features import Broken, Features, reason_of
from tsvllm.engine.inside import verdicts
from tsvllm.engine.lifecycle.process import EngineLost, EngineProcess

IN_ENGINE = ("resume", "fair_share", "hash_cache", "sleep", "host_cache", "drafts")
_TRIALS: dict[str, Callable[[trials.Sender], Awaitable[None]]] = {
    "drafts": trials.drafts,  # first, so that no other is blamed if drafts kill the engine
    "resume": trials.resume,
    "fair_share": trials.fair_share,
    "host_cache": trials.host_cache,
}


async def ask_engine(features: Features, engine: EngineProcess) -> None:
    """Asks the engine which of our features work in it, since it may be on another machine."""
    try:
        off = await engine.call("tsvllm_report", features.off)
    except EngineLost:
        raise
    except Exception as error:
        reason = f"the engine has not loaded our vLLM plugin ({reason_of(error)})"
        off = dict.fromkeys((*IN_ENGINE, verdicts.NOTES), reason)
    features.engine_reads_notes = engine.has_figures = off.pop(verdicts.NOTES, None) is None
    for name, reason in off.items():
        features.turn_off(name, reason)
    for name in IN_ENGINE:
        if name not in _TRIALS:
            features.turn_on(name)


async def run_trials(
    features: Features, engine: EngineProcess, llm: Any, passed: PassedChecks
) -> None:
    """Runs the checks not yet run. If one kills the engine, its feature is turned off."""
    for name, trial in _TRIALS.items():
        if name in features.verdicts or engine.client.resources.engine_dead:
            continue
        with features.checking(name):
            if not features.engine_reads_notes:
                raise Broken("the engine's scheduler does not read our notes")
            if name not in passed:
                try:
                    await engine.unless_lost(trial(trials.Sender(llm, engine.client)))
                except EngineLost as error:
                    raise Broken("the engine died or froze under its check") from error
                passed.add(name)
