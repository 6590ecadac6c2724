package tsvllm.auth;

import com.google.common.collect.EvictingQueue;
import java.util.Arrays;
import java.util.HashMap;
import java.util.Map;
import java.util.Queue;
import tsvllm.protocol.Message.Usage;

/** What the keys have used since the controller last took it. Python calls this `NewUsage`. */
public final class KeyUsage {
    /** As many of a key's failures as the database keeps. */
    private static final int FAILURES_KEPT = 1000;
    /** A key that has failed this often since the last report is flooding. */
    private static final int FLOOD = 10;
    private static final Map<String, Queue<Object>> FAILURES = new HashMap<>();

    private static KeyUsage unreported = new KeyUsage();

    /** By model, and then by key. */
    private final Map<String, Map<String, long[]>> tokens = new HashMap<>();
    private final Map<String, Double> rateResetsAt = new HashMap<>();
    /** Each one's `toString` is its JSON, and so is that of the whole queue. */
    public final transient Queue<Object> rows = EvictingQueue.create(100_000);
    private final transient Map<String, Integer> failureCounts = new HashMap<>();

    private KeyUsage() {}

    public static synchronized void add(String model, Usage usage) {
        usage.tokens.forEach((key, counts) -> {
            long[] sums = unreported.tokens.computeIfAbsent(model, any -> new HashMap<>())
                                  .computeIfAbsent(key, any -> new long[counts.length]);
            Arrays.setAll(sums, kind -> sums[kind] + counts[kind]);
            long spent = counts[0] + counts[2]; // the cached tokens are a part of the prompt's
            unreported.rateResetsAt.put(key, Allowance.of(key).spend(spent));
        });
        // A reservation shrinks only after the charge, or a waiting request could slip in between.
        usage.reservations.forEach(Admission::resize);
    }

    public static synchronized void addRow(String key, int status, Object row) {
        if (status < 400) {
            unreported.rows.add(row);
        } else {
            FAILURES.computeIfAbsent(key, any -> EvictingQueue.create(FAILURES_KEPT)).add(row);
            unreported.failureCounts.merge(key, 1, Integer::sum);
        }
    }

    /**
     * Puts the failures into the next report. Those of a flood wait here until it ends or the
     * controller calls, so the ones that the database would drop at once are never sent to it.
     */
    public static synchronized void releaseFailures(boolean ofFloodsToo) {
        FAILURES.forEach((key, failures) -> {
            if (ofFloodsToo || unreported.failureCounts.getOrDefault(key, 0) < FLOOD) {
                unreported.rows.addAll(failures);
                failures.clear();
            }
        });
    }

    public static synchronized KeyUsage takeNew() {
        releaseFailures(false);
        KeyUsage taken = unreported;
        unreported = new KeyUsage();
        return taken;
    }
}
