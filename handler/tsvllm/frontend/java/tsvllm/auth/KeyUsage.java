package tsvllm.auth;

import java.util.Arrays;
import java.util.HashMap;
import java.util.Map;
import tsvllm.protocol.Usage;

/** What the keys have used since the controller last took it. Python calls this `NewUsage`. */
public final class KeyUsage {
    private static KeyUsage unreported = new KeyUsage();

    /** By model, and then by key. */
    private final Map<String, Map<String, long[]>> tokens = new HashMap<>();
    private final Map<String, Double> rateResetsAt = new HashMap<>();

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

    public static synchronized KeyUsage takeNew() {
        KeyUsage taken = unreported;
        unreported = new KeyUsage();
        return taken;
    }
}
