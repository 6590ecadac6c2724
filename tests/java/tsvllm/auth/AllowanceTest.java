package tsvllm.auth;

import static org.junit.Assert.assertEquals;
import static org.junit.Assert.assertThrows;

import java.util.concurrent.TimeUnit;
import org.junit.Test;
import tsvllm.http.Refusal;

public class AllowanceTest {
    private long seconds;
    private final Allowance allowance = new Allowance(() -> TimeUnit.SECONDS.toNanos(seconds));

    private String take(long maxInFlight, long tokensPerMinute) {
        Caller caller = new Caller("ann", Role.USER);
        caller.maxInFlight = maxInFlight;
        caller.tokensPerMinute = tokensPerMinute;
        try {
            return allowance.take(caller).getOrDefault("x-ratelimit-remaining-tokens", "taken");
        } catch (Refusal refusal) {
            return refusal.reason;
        }
    }

    @Test
    public void whatWasOverspentIsWaitedOff() {
        assertEquals("60", take(0, 60));
        allowance.spend(180);
        seconds += 120;
        assertEquals("key_tokens_per_minute", take(0, 60));
        seconds += 1;
        assertEquals("1", take(0, 60));
    }

    @Test
    public void aLongLockOutSaysHowLong() {
        take(0, 60);
        allowance.spend(60 * 14);
        Caller caller = new Caller("ann", Role.USER);
        caller.tokensPerMinute = 60;
        String said = assertThrows(Refusal.class, () -> allowance.take(caller)).getMessage();
        assertEquals("Try again in 14 minutes.", said.substring(said.indexOf("Try")));
    }

    @Test
    public void anIdleKeySavesUpOneMinuteAtMost() {
        take(0, 60);
        seconds += 3600;
        allowance.spend(60);
        assertEquals("key_tokens_per_minute", take(0, 60));
    }

    @Test
    public void aNewLimitCountsOpenRequestsButNotPastTokens() {
        take(0, 0);
        allowance.spend(1000);
        assertEquals("key_max_in_flight", take(1, 60));
        allowance.release();
        assertEquals("60", take(1, 60));
    }
}
