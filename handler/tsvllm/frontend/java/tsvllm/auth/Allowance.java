package tsvllm.auth;

import java.util.HashMap;
import java.util.HashSet;
import java.util.LinkedHashSet;
import java.util.Map;
import java.util.Set;
import java.util.concurrent.ConcurrentHashMap;
import java.util.function.LongSupplier;
import tsvllm.http.Refusal;

/**
 * What one key has in flight and has spent, over all models. It outlasts edits of the keys file.
 *
 * <p>A request's tokens are known only as they are made, so each running request has a reservation
 * for those that it is expected to use. While the reservations would use up a limit, newer requests
 * wait in order, and are then admitted or refused by what was really spent.
 */
final class Allowance {
    private static final Map<String, Allowance> BY_KEY = new ConcurrentHashMap<>();
    private static final double MINUTE_NS = 60e9;

    private final LongSupplier clock;
    private final Set<Admission> running = new HashSet<>();
    private final Set<Admission> waiting = new LinkedHashSet<>();
    private Caller key = Caller.ANYONE;
    private long reserved;
    /** The used tokens that still count against `tokens_per_minute`. They drain at that rate. */
    private double debt;
    private long drainedAt;
    private long spentSinceStart;

    Allowance(LongSupplier nanoClock) {
        clock = nanoClock;
        drainedAt = clock.getAsLong();
    }

    static Allowance of(String key) {
        return BY_KEY.computeIfAbsent(key, any -> new Allowance(System::nanoTime));
    }

    synchronized void setLimits(Caller entry) {
        drain();
        if (entry.rateResetsAt != key.rateResetsAt) {
            debt += Math.max(0, entry.rateResetsAt - now()) * entry.tokensPerMinute / 60;
        }
        key = entry;
        wakeNext();
    }

    /** False if the request must wait, in which case it is woken when its turn comes. */
    synchronized boolean admit(Admission request) throws Refusal {
        drain();
        checkBudget();
        checkRate();
        int ahead = waiting.contains(request) ? 0 : waiting.size();
        boolean hasSlot = key.maxInFlight == 0 || running.size() + ahead < key.maxInFlight;
        if (!hasSlot && !(ahead < countLeaving() && request.waitsForHangUp())) {
            throw refusal("key_max_in_flight", 1,
                    "The key '" + key + "' already has its " + key.maxInFlight
                            + " requests open (max_in_flight).");
        }
        boolean isNext = waiting.isEmpty() || waiting.iterator().next() == request;
        if (!isNext || !hasSlot || reserved >= tokensLeft()) {
            waiting.add(request);
            return false;
        }
        waiting.remove(request);
        running.add(request);
        reserved += request.reserved;
        request.sender.addHeaders(headers());
        wakeNext();
        return true;
    }

    synchronized void checkBudget() throws Refusal {
        if (key.budget != null && spentSinceStart >= key.budget.stopAt) {
            long wait = Math.max(1, (long) (key.budget.resetsAt - now()));
            throw refusal(Refusal.SPENT_BUDGET, wait, key.budget.problem + tryAgainIn(wait))
                    .with("x-should-retry", false);
        }
    }

    private void checkRate() throws Refusal {
        if (key.tokensPerMinute > 0 && debt >= key.tokensPerMinute) {
            long wait = secondsToDrain(debt - key.tokensPerMinute + 1);
            throw refusal("key_tokens_per_minute", wait,
                    "The key '" + key + "' has used its " + key.tokensPerMinute
                            + " tokens a minute (tokens_per_minute)." + tryAgainIn(wait));
        }
    }

    private long countLeaving() {
        return running.stream().filter(each -> each.sender.mayHaveLeft()).count();
    }

    /** What the key's limits allow now, or Long.MAX_VALUE if it has none. */
    synchronized long tokensLeft() {
        long left = key.tokensPerMinute > 0 ? key.tokensPerMinute - (long) debt : Long.MAX_VALUE;
        return key.budget == null ? left : Math.min(left, key.budget.stopAt - spentSinceStart);
    }

    synchronized void resize(Admission request, long tokens) {
        reserved += running.contains(request) ? tokens - request.reserved : 0;
        request.reserved = tokens;
        wakeNext();
    }

    synchronized void release(Admission request) {
        resize(request, 0);
        running.remove(request);
        waiting.remove(request);
        wakeNext();
    }

    /** Charges the tokens, and returns when the debt will have drained, in seconds since 1970. */
    synchronized double spend(long tokens) {
        drain();
        spentSinceStart += tokens;
        debt += tokens;
        return key.tokensPerMinute == 0 ? 0 : now() + debt * 60 / key.tokensPerMinute;
    }

    private void wakeNext() {
        if (!waiting.isEmpty()) {
            waiting.iterator().next().wake();
        }
    }

    private void drain() {
        long now = clock.getAsLong();
        double drained = (now - drainedAt) / MINUTE_NS * key.tokensPerMinute;
        debt = key.tokensPerMinute == 0 ? 0 : Math.max(0, debt - drained);
        drainedAt = now;
    }

    private static double now() {
        return System.currentTimeMillis() / 1000.0;
    }

    private long secondsToDrain(double tokens) {
        return (long) Math.ceil(tokens * 60 / key.tokensPerMinute);
    }

    private static String tryAgainIn(long seconds) {
        String wait = seconds < 120 ? seconds + " s"
                : seconds < 7200    ? (seconds + 59) / 60 + " minutes"
                                    : (seconds + 3599) / 3600 + " hours";
        return " Try again in " + wait + ".";
    }

    private Refusal refusal(String reason, long waitSeconds, String problem) {
        Refusal refusal = new Refusal(429, reason, problem);
        headers().forEach(refusal::with);
        return refusal.with("retry-after", waitSeconds);
    }

    private Map<String, String> headers() {
        Map<String, String> headers = new HashMap<>();
        if (key.maxInFlight > 0) {
            state(headers, "requests", key.maxInFlight, running.size(), 1);
        }
        if (key.tokensPerMinute > 0) {
            state(headers, "tokens", key.tokensPerMinute, (long) debt, secondsToDrain(debt));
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
