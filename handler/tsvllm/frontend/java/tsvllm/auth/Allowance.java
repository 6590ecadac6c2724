package tsvllm.auth;

import java.util.HashMap;
import java.util.Map;
import java.util.concurrent.ConcurrentHashMap;
import java.util.function.LongSupplier;
import tsvllm.http.Refusal;

/**
 * What one key has in flight and has spent, over all models. It outlasts edits of the keys file.
 *
 * <p>A request's tokens are known only as they are made, so a key can overspend. What it has spent
 * drains at its rate, and it waits until that is under one minute's worth again.
 */
public final class Allowance {
    private static final Map<String, Allowance> BY_KEY = new ConcurrentHashMap<>();
    private static final double MINUTE_NS = 60e9;

    private final LongSupplier clock;
    private long inFlight;
    private long tokensPerMinute;
    private double spent;
    private long total;
    private boolean isNew = true;
    private long drainedAt;

    Allowance(LongSupplier nanoClock) {
        clock = nanoClock;
        drainedAt = clock.getAsLong();
    }

    public static Allowance of(String key) {
        return BY_KEY.computeIfAbsent(key, any -> new Allowance(System::nanoTime));
    }

    /** Counts one more request until `release`. Returns the headers that state the key's limits. */
    public synchronized Map<String, String> take(Caller caller) throws Refusal {
        drain();
        tokensPerMinute = caller.tokensPerMinute;
        spent += isNew ? caller.spent : 0;
        isNew = false;
        checkBudget(caller);
        if (tokensPerMinute > 0 && spent >= tokensPerMinute) {
            long wait = Math.max(1, secondsToDrain(spent - tokensPerMinute + 1));
            String problem = "has used its " + tokensPerMinute
                    + " tokens a minute (tokens_per_minute). Try again in " + inWords(wait) + ".";
            throw refusal(
                    caller, "key_tokens_per_minute", "The key '" + caller + "' " + problem, wait);
        }
        if (caller.maxInFlight > 0 && inFlight >= caller.maxInFlight) {
            String limit = caller.maxInFlight + " requests open (max_in_flight).";
            throw refusal(caller, "key_max_in_flight",
                    "The key '" + caller + "' already has its " + limit, 1);
        }
        inFlight++;
        return headers(caller);
    }

    /** A batch's line is held to this alone. */
    public synchronized void checkBudget(Caller caller) throws Refusal {
        if (caller.budget != null && total >= caller.budget.stopAt) {
            long wait =
                    Math.max(1, (long) caller.budget.resetsAt - System.currentTimeMillis() / 1000);
            String problem = caller.budget.problem + " Try again in " + inWords(wait) + ".";
            throw refusal(caller, "key_budget", problem, wait).with("x-should-retry", false);
        }
    }

    /** What the key's limits allow now, or Long.MAX_VALUE if it has none. */
    public synchronized long tokensLeft(Caller caller) {
        long ofMinute = tokensPerMinute > 0 ? tokensPerMinute - (long) spent : Long.MAX_VALUE;
        return caller.budget == null ? ofMinute : Math.min(ofMinute, caller.budget.stopAt - total);
    }

    private static String inWords(long seconds) {
        return seconds < 120     ? seconds + " s"
                : seconds < 7200 ? (seconds + 59) / 60 + " minutes"
                                 : (seconds + 3599) / 3600 + " hours";
    }

    public synchronized void release() {
        inFlight--;
    }

    synchronized void spend(long tokens) {
        drain();
        spent += tokens;
        total += tokens;
    }

    private void drain() {
        long now = clock.getAsLong();
        double drained = (now - drainedAt) / MINUTE_NS * tokensPerMinute;
        spent = tokensPerMinute == 0 ? 0 : Math.max(0, spent - drained);
        drainedAt = now;
    }

    private long secondsToDrain(double tokens) {
        return (long) Math.ceil(tokens * 60 / tokensPerMinute);
    }

    private Refusal refusal(Caller caller, String reason, String problem, long waitSeconds) {
        Refusal refusal = new Refusal(429, reason, problem);
        headers(caller).forEach(refusal::with);
        return refusal.with("retry-after", waitSeconds);
    }

    private Map<String, String> headers(Caller caller) {
        Map<String, String> headers = new HashMap<>();
        if (caller.maxInFlight > 0) {
            state(headers, "requests", caller.maxInFlight, inFlight, 1);
        }
        if (tokensPerMinute > 0) {
            state(headers, "tokens", tokensPerMinute, (long) spent, secondsToDrain(spent));
        }
        return headers;
    }

    private static void state(
            Map<String, String> headers, String what, long limit, long used, long resetSeconds) {
        headers.put("x-ratelimit-limit-" + what, String.valueOf(limit));
        headers.put("x-ratelimit-remaining-" + what, String.valueOf(Math.max(0, limit - used)));
        headers.put("x-ratelimit-reset-" + what, resetSeconds + "s");
    }
}
