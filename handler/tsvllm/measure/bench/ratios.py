"""Our figures divided by those of each peer, and of the best one."""

from collections.abc import Sequence
from statistics import median

from tsvllm.measure.load.stats import Figures, grouped

THROUGHPUTS = ("tokens_per_s", "requests_per_s", "turns_per_s")
_TIMES = ("ttft_p50_ms", "ttft_p95_ms", "tpot_p50_ms")
COMPARED = (*THROUGHPUTS, *_TIMES, "front_end_us_per_request")


def ratios(runs: Sequence[Figures], ours: str) -> list[Figures]:
    """Our figures divided by each peer's, for each round in which no request failed."""
    found = []
    for (setting, load), group in grouped(runs, "setting", "load").items():
        by_server = grouped((run for run in group if not run["failed"]), "server")
        mine = {run["round"]: run for run in by_server.pop((ours,), [])}
        for (peer,), theirs in by_server.items():
            pairs = [(mine[run["round"]], run) for run in theirs if run["round"] in mine]
            if pairs:
                rounds = {
                    key: [a[key] / b[key] for a, b in pairs if a.get(key) and b.get(key)]
                    for key in COMPARED
                }
                found.append({"setting": setting, "load": load, "peer": peer} | rounds)
    return found


def ratios_to_best(each_peer: Sequence[Figures]) -> list[Figures]:
    """For each load and figure, the ratios to the peer that we compare worst with.

    The engine alone is left out, since nobody can serve with it.
    """
    found = []
    servers = (entry for entry in each_peer if entry["peer"] != "engine")
    for (setting, load), group in grouped(servers, "setting", "load").items():
        row = {"setting": setting, "load": load, "peers": {}}
        for key in COMPARED:
            measured = sorted((x for x in group if x.get(key)), key=lambda x: median(x[key]))
            if measured:
                best = measured[0 if key in THROUGHPUTS else -1]
                row[key], row["peers"][key] = best[key], best["peer"]
        found.append(row)
    return found
