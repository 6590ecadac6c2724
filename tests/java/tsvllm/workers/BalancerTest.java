package tsvllm.workers;

import static org.junit.Assert.assertSame;

import java.util.List;
import org.junit.Test;

public class BalancerTest {
    private static final long CONVERSATION = 7;

    private final Balancer balancer = new Balancer();
    private final Rank one = new Rank(null, 0);
    private final Rank other = new Rank(null, 0);

    private Rank pick(long conversation, boolean isBatch) {
        return balancer.pick(List.of(one, other), conversation, isBatch, 16);
    }

    @Test
    public void aBatchDrivesNoPersonFromTheirReplica() {
        other.open.add(false, 1);
        one.open.add(true, 500);
        assertSame(one, pick(CONVERSATION, false));
        one.open.add(false, 5);
        assertSame(one, pick(CONVERSATION, false));
        one.open.add(false, 11);
        assertSame(other, pick(CONVERSATION, false));
    }

    @Test
    public void aBatchRequestGoesWhereThereIsLeastOfAnyWork() {
        one.open.add(true, 2);
        other.open.add(false, 3);
        assertSame(one, pick(Balancer.NO_CONVERSATION, true));
        one.open.add(true, 2);
        assertSame(other, pick(Balancer.NO_CONVERSATION, true));
    }
}
