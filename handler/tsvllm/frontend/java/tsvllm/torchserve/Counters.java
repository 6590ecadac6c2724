package tsvllm.torchserve;

import java.util.Map;
import java.util.concurrent.ConcurrentHashMap;

/** Counts what only the plugin sees. The controller turns these into metrics. */
public final class Counters {
    /** By the counter's name, and then by its label. */
    public static final Map<String, Map<String, Long>> ALL = new ConcurrentHashMap<>();

    public static void add(String name, String label) {
        add(name, label, 1);
    }

    public static void add(String name, String label, long amount) {
        ALL.computeIfAbsent(name, any -> new ConcurrentHashMap<>()).merge(label, amount, Long::sum);
    }
}
