package tsvllm.workers;

import static java.nio.charset.StandardCharsets.UTF_8;
import static org.junit.Assert.assertEquals;

import com.google.common.base.Ticker;
import java.util.Arrays;
import java.util.List;
import java.util.concurrent.TimeUnit;
import java.util.stream.Collectors;
import org.junit.Test;
import tsvllm.http.Refusal;

public class FatalRequestsTest {
    private long now;
    private final FatalRequests fatal = new FatalRequests(new Ticker() {
        @Override
        public long read() {
            return now;
        }
    });

    private static Fingerprint request(String body) {
        return new Fingerprint(List.of(body.getBytes(UTF_8)));
    }

    private void workerDiesWith(String... bodies) {
        fatal.workerDied(
                Arrays.stream(bodies).map(FatalRequestsTest::request).collect(Collectors.toSet()));
    }

    private String verdict(String body) {
        Refusal refusal = fatal.verdicts.getIfPresent(request(body));
        if (refusal != null) {
            return refusal.status + " " + refusal.reason;
        }
        return fatal.isSuspect(request(body)) ? "suspect" : "fine";
    }

    @Test
    public void theThirdDeathFindsTheRequestAndSparesItsNeighbours() {
        workerDiesWith("bad", "bad", "one");
        assertEquals("fine", verdict("bad"));
        workerDiesWith("bad", "one", "two");
        assertEquals(List.of("suspect", "suspect", "fine"),
                List.of(verdict("bad"), verdict("one"), verdict("two")));
        workerDiesWith("bad", "two");
        workerDiesWith("one", "two");
        assertEquals(List.of("500 kills_workers", "fine", "fine"),
                List.of(verdict("bad"), verdict("one"), verdict("two")));
    }

    @Test
    public void twoSuspectsAtOneDeathProveNothing() {
        for (int death = 0; death < 3; death++) {
            workerDiesWith("one", "two");
        }
        assertEquals("suspect", verdict("one"));
    }

    @Test
    public void aReplyClearsASuspect() {
        workerDiesWith("one");
        workerDiesWith("one");
        fatal.answered(request("one"));
        workerDiesWith("one");
        assertEquals("fine", verdict("one"));
    }

    @Test
    public void aVerdictLastsAndASuspicionPasses() {
        for (int death = 0; death < 3; death++) {
            workerDiesWith("bad");
        }
        fatal.answered(request("bad"));
        assertEquals("500 kills_workers", verdict("bad"));
        assertEquals("fine", verdict("bed"));
        workerDiesWith("one");
        workerDiesWith("one");
        now += TimeUnit.HOURS.toNanos(2);
        assertEquals(List.of("500 kills_workers", "fine"), List.of(verdict("bad"), verdict("one")));
    }
}
