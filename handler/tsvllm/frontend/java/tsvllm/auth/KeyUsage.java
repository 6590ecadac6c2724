package tsvllm.auth;

import java.util.Arrays;
import java.util.HashMap;
import java.util.Map;

/** What each key has used of each model, until the controller takes it. */
public final class KeyUsage {
    /** By model, and then by key. */
    private static Map<String, Map<String, long[]>> unreported = new HashMap<>();

    private KeyUsage() {}

    /** For each entry of a worker's usage message. The cached tokens are part of the prompt's. */
    public static synchronized void add(String model, String key, long[] counts) {
        long[] sums = unreported.computeIfAbsent(model, any -> new HashMap<>())
                              .computeIfAbsent(key, any -> new long[counts.length]);
        Arrays.setAll(sums, kind -> sums[kind] + counts[kind]);
        Allowance.of(key).spend(counts[0] + counts[2]);
    }

    public static synchronized Map<String, Map<String, long[]>> takeNew() {
        Map<String, Map<String, long[]>> taken = unreported;
        unreported = new HashMap<>();
        return taken;
    }
}
