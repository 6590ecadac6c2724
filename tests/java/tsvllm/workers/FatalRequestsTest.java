package tsvllm.workers;

import static java.nio.charset.StandardCharsets.UTF_8;
import static org.junit.Assert.assertEquals;

import java.util.Arrays;
import java.util.List;
import java.util.stream.Collectors;
import org.junit.Test;
import tsvllm.http.Refusal;

public class FatalRequestsTest {
    private double now;
    private final FatalRequests fatal = new FatalRequests(() -> now);

    private static Fingerprint request(String body) {
        return new Fingerprint(List.of(body.getBytes(UTF_8)));
    }

    private void workerDiesWith(String... bodies) {
        fatal.workerDied(
                Arrays.stream(bodies).map(FatalRequestsTest::request).collect(Collectors.toList()));
    }

    private String verdict(String body) {
        try {
            return fatal.check(request(body)) ? "suspect" : "fine";
        } catch (Refusal refusal) {
            return refusal.status + " " + refusal.reason;
        }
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
    public void aVerdictHoldsForAnHour() {
        for (int death = 0; death < 3; death++) {
            workerDiesWith("bad");
        }
        fatal.answered(request("bad"));
        assertEquals("500 kills_workers", verdict("bad"));
        assertEquals("fine", verdict("bed"));
        now += 3601;
        assertEquals("fine", verdict("bad"));
    }
}
