package tsvllm.workers;

import tsvllm.protocol.State;
import tsvllm.protocol.Status;

/**
 * One replica's dealings with the arbiter: what it was told, and how long it has stood as it does.
 */
final class ClaimTracker {
    /** A worker that has not obeyed by a status this much later will not: its wish had passed. */
    private static final double OBEYS_WITHIN_S = 2;
    /** A dead worker's engine holds its memory for about this long. */
    private static final double DYING_S = 2;
    private static final double SHORTEST_TURN_S = 5;
    private static final double LONGEST_TURN_S = 30;

    private Arbiter.Use use = Arbiter.Use.RESTING;
    private double since;
    private double loadS;
    /** The state in which it was told to load or step aside, or null. */
    private State toldIn;
    private double toldAt;

    void told(Status status, double now) {
        toldIn = status.state;
        toldAt = now;
    }

    /** `heardAt` is when the worker sent `status`, or last sent anything. */
    Arbiter.Claim claim(String model, Status status, double heardAt, double now) {
        if (status.state != toldIn || heardAt > toldAt + OBEYS_WITHIN_S) {
            toldIn = null;
        }
        become(useOf(status), now);
        Arbiter.Claim claim = new Arbiter.Claim(model, status.shares, use);
        claim.ageS = now - since;
        // A turn as long as the load keeps a device at work for at least half of the time.
        claim.turnS = Math.max(SHORTEST_TURN_S, Math.min(loadS, LONGEST_TURN_S));
        return claim;
    }

    /** For a replica whose worker does not answer. Null once it holds no memory. */
    Arbiter.Claim claimOfAbsent(String model, Status last, double now) {
        if (!last.onDemand) {
            return new Arbiter.Claim(model, last.shares, Arbiter.Use.PINNED);
        }
        toldIn = null;
        if (use == Arbiter.Use.ARRIVING || use == Arbiter.Use.SERVING) {
            become(Arbiter.Use.LEAVING, now);
        } else if (use != Arbiter.Use.LEAVING || now - since > DYING_S) {
            become(Arbiter.Use.RESTING, now);
            return null;
        }
        return new Arbiter.Claim(model, last.shares, use);
    }

    private Arbiter.Use useOf(Status status) {
        if (!status.onDemand) {
            return Arbiter.Use.PINNED;
        }
        switch (status.state) {
            case LOADING:
            case REBUILDING:
                return Arbiter.Use.ARRIVING;
            case READY:
                return toldIn == null ? Arbiter.Use.SERVING : Arbiter.Use.LEAVING;
            case DRAINING:
                return Arbiter.Use.LEAVING;
            default:
                if (toldIn != null) {
                    return Arbiter.Use.ARRIVING;
                }
                return status.wantsRoom ? Arbiter.Use.WANTING : Arbiter.Use.RESTING;
        }
    }

    private void become(Arbiter.Use next, double now) {
        if (next != use) {
            loadS = use == Arbiter.Use.ARRIVING ? now - since : loadS;
            use = next;
            since = now;
        }
    }
}
