package tsvllm.workers;

import static org.junit.Assert.assertEquals;
import static org.junit.Assert.assertNotNull;
import static org.junit.Assert.assertNull;

import org.junit.Test;
import tsvllm.protocol.State;
import tsvllm.protocol.Status;

public class ClaimTrackerTest {
    private final ClaimTracker tracker = new ClaimTracker();

    static Status status(State state, boolean wantsRoom) {
        Status status = new Status();
        status.onDemand = true;
        status.state = state;
        status.wantsRoom = wantsRoom;
        return status;
    }

    private Arbiter.Claim hear(State state, double now) {
        return tracker.claim("m", status(state, false), now, now);
    }

    @Test
    public void roomThatWasGrantedStaysTakenUntilTheWorkerHasHadItsSay() {
        Status wanting = status(State.UNLOADED, true);
        tracker.told(wanting, 10);
        assertEquals(Arbiter.Use.ARRIVING, tracker.claim("m", wanting, 10.1, 10.2).use);
        assertEquals(Arbiter.Use.ARRIVING, tracker.claim("m", wanting, 10.1, 50).use);
        assertEquals(Arbiter.Use.RESTING, hear(State.UNLOADED, 51).use);
    }

    @Test
    public void aTurnIsAsLongAsTheLoadWas() {
        hear(State.LOADING, 100);
        hear(State.READY, 112);
        Arbiter.Claim claim = hear(State.READY, 115);
        assertEquals(12, claim.turnS, 0);
        assertEquals(3, claim.ageS, 0);
    }

    @Test
    public void aDeadWorkersRoomIsFreeOnceItsEngineHasHadTimeToEnd() {
        hear(State.READY, 1);
        Status last = status(State.READY, false);
        assertEquals(Arbiter.Use.LEAVING, tracker.claimOfAbsent("m", last, 100).use);
        assertNotNull(tracker.claimOfAbsent("m", last, 101));
        assertNull(tracker.claimOfAbsent("m", last, 103));
        last.onDemand = false;
        assertEquals(Arbiter.Use.PINNED, tracker.claimOfAbsent("m", last, 999).use);
    }
}
