package tsvllm.workers;

import com.google.common.base.Ticker;
import com.google.common.cache.Cache;
import com.google.common.cache.CacheBuilder;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.concurrent.TimeUnit;
import tsvllm.http.Refusal;

/**
 * Refuses the requests that kill one version's workers or engines, for as long as it is served. A
 * worker finds those that kill its engines. Those that end or hang a worker are found here, since
 * only the plugin outlives a worker.
 *
 * <p>One death says little, so every request that was open carries on. One that was open at two
 * deaths is a suspect, and a worker runs one suspect at a time. So the third death shows which it
 * is.
 */
final class FatalRequests {
    private static final int SUSPECT_AT = 2;

    private final CacheBuilder<Object, Object> caches =
            CacheBuilder.newBuilder().maximumSize(10_000);
    final Cache<Fingerprint, Refusal> verdicts = caches.build();
    /** How many workers died under each request. Deaths that are hours apart are chance. */
    private final Map<Fingerprint, Integer> deaths;

    FatalRequests(Ticker clock) {
        caches.ticker(clock).expireAfterWrite(1, TimeUnit.HOURS);
        deaths = caches.<Fingerprint, Integer>build().asMap();
    }

    /** A suspect must wait until its worker runs no other suspect. */
    boolean isSuspect(Fingerprint request) {
        return deaths.getOrDefault(request, 0) >= SUSPECT_AT;
    }

    synchronized void workerDied(Set<Fingerprint> open) {
        List<Fingerprint> suspects = new ArrayList<>();
        for (Fingerprint request : open) {
            request.digest();
            if (deaths.merge(request, 1, Integer::sum) > SUSPECT_AT) {
                suspects.add(request);
            }
        }
        if (suspects.size() == 1) {
            refuse(suspects.get(0), "kills_workers", "kills the model's worker");
            deaths.clear(); // this request explains the deaths that the others saw
        }
    }

    void refuse(Fingerprint request, String reason, String harm) {
        request.digest();
        String message = "This request " + harm + ", so it is not run again.";
        verdicts.put(request, new Refusal(500, reason, message).with("x-should-retry", false));
    }

    void answered(Fingerprint request) {
        deaths.remove(request);
    }
}
