package tsvllm.auth;

import static org.junit.Assert.assertEquals;
import static org.junit.Assert.assertTrue;

import java.util.Map;
import java.util.concurrent.Executor;
import java.util.concurrent.TimeUnit;
import org.junit.Test;
import org.pytorch.serve.util.messages.Predictions;
import org.pytorch.serve.util.messages.RequestInput;
import tsvllm.http.Refusal;
import tsvllm.workers.Sender;

public class AllowanceTest {
    private long seconds;
    private final Allowance allowance = new Allowance(() -> TimeUnit.SECONDS.toNanos(seconds));

    private final class Request implements Sender {
        final Admission admission =
                new Admission(Caller.ANYONE, new RequestInput(""), this, () -> {});
        String tokensLeft = "taken";
        String problem;
        boolean hasLeft;

        Request(long reserved) {
            admission.reserved = reserved;
        }

        String ask() {
            try {
                return allowance.admit(admission) ? tokensLeft : "waits";
            } catch (Refusal refusal) {
                problem = refusal.getMessage();
                return refusal.reason;
            }
        }

        @Override
        public void addHeaders(Map<String, String> headers) {
            tokensLeft = headers.getOrDefault("x-ratelimit-remaining-tokens", tokensLeft);
        }

        @Override
        public boolean hasLeft() {
            return hasLeft;
        }

        @Override
        public boolean hasBegun() {
            return false;
        }

        @Override
        public Executor executor() {
            return Runnable::run;
        }

        @Override
        public void receive(Predictions part, boolean last) {}

        @Override
        public void fail(Refusal refusal) {}
    }

    private Caller limit(long maxInFlight, long tokensPerMinute) {
        Caller key = new Caller("ann", Role.USER);
        key.maxInFlight = maxInFlight;
        key.tokensPerMinute = tokensPerMinute;
        allowance.setLimits(key);
        return key;
    }

    private String take() {
        return new Request(0).ask();
    }

    @Test
    public void whatWasOverspentIsWaitedOff() {
        limit(0, 60);
        assertEquals("60", take());
        allowance.spend(180);
        seconds += 120;
        assertEquals("key_tokens_per_minute", take());
        seconds += 1;
        assertEquals("1", take());
    }

    @Test
    public void aDebtIsTakenOverFromTheLastRunOnce() {
        Caller key = new Caller("ann", Role.USER);
        key.tokensPerMinute = 60;
        key.rateResetsAt = System.currentTimeMillis() / 1000.0 + 600;
        allowance.setLimits(key);
        allowance.setLimits(key);
        assertEquals("key_tokens_per_minute", take());
        seconds += 600;
        assertEquals("60", take());
    }

    @Test
    public void aLongLockOutSaysHowLong() {
        limit(0, 60);
        allowance.spend(60 * 14);
        Request request = new Request(0);
        request.ask();
        assertTrue(request.problem, request.problem.endsWith("Try again in 14 minutes."));
    }

    @Test
    public void anIdleKeySavesUpOneMinuteAtMost() {
        limit(0, 60);
        seconds += 3600;
        allowance.spend(60);
        assertEquals("key_tokens_per_minute", take());
    }

    @Test
    public void aNewLimitCountsOpenRequestsButNotPastTokens() {
        Request open = new Request(0);
        open.ask();
        allowance.spend(1000);
        limit(1, 60);
        assertEquals("key_max_in_flight", take());
        allowance.release(open.admission);
        assertEquals("60", take());
    }

    @Test
    public void reservationsHoldLaterRequestsBackInOrderButRefuseNone() {
        limit(0, 100);
        Request first = new Request(500), second = new Request(500), third = new Request(1);
        assertEquals("100 waits waits", first.ask() + " " + second.ask() + " " + third.ask());
        allowance.resize(first.admission, 60);
        assertEquals("waits 100 waits", third.ask() + " " + second.ask() + " " + third.ask());
        allowance.spend(120);
        assertEquals("key_tokens_per_minute", third.ask());
    }

    @Test
    public void oneRequestWaitsForTheSlotOfEachClientThatIsLeaving() {
        limit(1, 0);
        Request leaving = new Request(0), next = new Request(0);
        leaving.ask();
        leaving.hasLeft = true;
        assertEquals("waits key_max_in_flight", next.ask() + " " + take());
        allowance.release(leaving.admission);
        assertEquals("taken", next.ask());
    }
}
