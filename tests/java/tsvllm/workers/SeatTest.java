package tsvllm.workers;

import static org.junit.Assert.assertEquals;
import static org.junit.Assert.assertNotNull;
import static org.junit.Assert.assertNull;

import org.junit.Test;
import tsvllm.protocol.State;
import tsvllm.protocol.Status;

public class SeatTest {
    private final Seat seat = new Seat();

    static Status status(State state, boolean wantsRoom) {
        Status status = new Status();
        status.onDemand = true;
        status.state = state;
        status.wantsRoom = wantsRoom;
        return status;
    }

    private Arbiter.Claim hear(State state, double now) {
        return seat.claim("m", status(state, false), now, now);
    }

    @Test
    public void roomThatWasGrantedStaysTakenUntilTheWorkerHasHadItsSay() {
        Status wanting = status(State.UNLOADED, true);
        seat.told(wanting, 10);
        assertEquals(Arbiter.Tenure.ARRIVING, seat.claim("m", wanting, 10.1, 10.2).tenure);
        assertEquals(Arbiter.Tenure.ARRIVING, seat.claim("m", wanting, 10.1, 50).tenure);
        assertEquals(Arbiter.Tenure.RESTING, hear(State.UNLOADED, 51).tenure);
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
        assertEquals(Arbiter.Tenure.LEAVING, seat.claimOfAbsent("m", last, 100).tenure);
        assertNotNull(seat.claimOfAbsent("m", last, 101));
        assertNull(seat.claimOfAbsent("m", last, 103));
        last.onDemand = false;
        assertEquals(Arbiter.Tenure.PINNED, seat.claimOfAbsent("m", last, 999).tenure);
    }
}
