package tsvllm.workers;

import java.util.ArrayList;
import java.util.Collection;
import java.util.HashSet;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.function.DoubleSupplier;
import tsvllm.http.Refusal;

/**
 * Finds the requests that end or hang a model's workers, and refuses them. Only the plugin can,
 * since it alone outlives a worker. A worker finds those that kill its engines.
 *
 * <p>One death says little, so all who were there carry on. A request that was there for two is a
 * suspect, and a worker runs one suspect at a time. So the third death shows which it is.
 */
final class FatalRequests {
    private static final int SUSPECT_AT = 2;
    private static final int REMEMBERED = 10_000;
    private static final double FORGET_AFTER_S = 3600;

    private static final class History {
        int workerDeaths;
        boolean kills;
        double updatedAt;
    }

    private final Map<Fingerprint, History> known = new RecentMap<>(REMEMBERED);
    private final DoubleSupplier clock;

    FatalRequests(DoubleSupplier clock) {
        this.clock = clock;
    }

    /** Returns whether the request must wait until its worker runs no other suspect. */
    synchronized boolean check(Fingerprint request) throws Refusal {
        History history = find(request);
        if (history != null && history.kills) {
            throw Refusals.killsWorkers();
        }
        return history != null && history.workerDeaths >= SUSPECT_AT;
    }

    synchronized void workerDied(Collection<Fingerprint> open) {
        List<History> suspects = new ArrayList<>();
        for (Fingerprint request : new HashSet<>(open)) {
            History history = update(request);
            if (history.workerDeaths++ >= SUSPECT_AT) {
                suspects.add(history);
            }
        }
        if (suspects.size() == 1) {
            suspects.get(0).kills = true;
            known.values().removeIf(other -> !other.kills); // it explains the deaths that they saw
        }
    }

    synchronized void answered(Fingerprint request) {
        History history = find(request);
        if (history != null && !history.kills) {
            known.remove(request);
        }
    }

    private History find(Fingerprint request) {
        History history = known.get(request);
        if (history != null && clock.getAsDouble() - history.updatedAt > FORGET_AFTER_S) {
            known.remove(request);
            return null;
        }
        return history;
    }

    private History update(Fingerprint request) {
        request.digest();
        History history = Objects.requireNonNullElseGet(find(request), History::new);
        history.updatedAt = clock.getAsDouble();
        known.put(request, history);
        return history;
    }
}
