package tsvllm.workers;

import java.util.ArrayList;
import java.util.Collection;
import java.util.HashMap;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import tsvllm.protocol.Control;
import tsvllm.protocol.Status;
import tsvllm.torchserve.Jvm;

/** Shows the arbiter how the replicas stand, and tells their workers what it has decided. */
public final class Room {
    public static final int MAX_LOADED = Integer.parseInt(Jvm.setting("tsvllm_max_loaded", "0"));
    /** A reservation lapses by itself, since the command that made it may be killed. */
    private static final double RESERVED_FOR_S = 10;
    private static final Arbiter ARBITER = new Arbiter(MAX_LOADED);

    /** Room for a model that is not on demand, until its workers can speak for themselves. */
    private static final class Reservation {
        final Arbiter.Claim claim;
        final double until = Clock.now() + RESERVED_FOR_S;

        Reservation(Arbiter.Claim claim) {
            this.claim = claim;
        }
    }

    private static final Map<List<String>, Reservation> RESERVED = new HashMap<>();

    private Room() {}

    /** Returns false while models that are on demand have yet to step aside for this one. */
    public static synchronized boolean reserve(
            String model, String version, Map<String, Double> shares) {
        Arbiter.Claim claim = new Arbiter.Claim(model, shares, Arbiter.Use.WANTING);
        claim.ageS = Double.POSITIVE_INFINITY;
        RESERVED.put(List.of(model, version), new Reservation(claim));
        List<Arbiter.Claim> claims = withReservations(claims().values());
        return ARBITER.whyNever(claim, claims) != null || ARBITER.plan(claims).load.contains(claim);
    }

    static synchronized void refresh() {
        if (Registry.ours(false).stream().noneMatch(each -> each.status.onDemand)) {
            return;
        }
        Map<Replica, Arbiter.Claim> byReplica = claims();
        List<Arbiter.Claim> claims = withReservations(byReplica.values());
        Arbiter.Plan plan = ARBITER.plan(claims);
        byReplica.forEach((replica, claim) -> {
            boolean isOut = claim.use == Arbiter.Use.RESTING || claim.use == Arbiter.Use.WANTING;
            replica.whyNoRoom = isOut ? ARBITER.whyNever(claim, claims) : null;
            if (plan.load.contains(claim)) {
                tell(replica, Control.LOAD);
            } else if (plan.stepAside.contains(claim)) {
                tell(replica, Control.STEP_ASIDE);
            }
        });
    }

    private static Map<Replica, Arbiter.Claim> claims() {
        Map<Replica, Arbiter.Claim> claims = new LinkedHashMap<>();
        double now = Clock.now();
        for (Deployment deployment : Registry.ours(false)) {
            for (Replica replica : deployment.replicas) {
                WorkerChannel worker = replica.answering();
                if (worker != null) {
                    double heardAt = worker.heardAt; // first, so that the status is no older
                    Arbiter.Claim claim =
                            replica.tracker.claim(deployment.name(), worker.status, heardAt, now);
                    claim.idleS = worker.idleS();
                    claims.put(replica, claim);
                } else if (replica.started) {
                    Status last = replica.lastStatus;
                    claims.put(
                            replica, replica.tracker.claimOfAbsent(deployment.name(), last, now));
                }
            }
            if (deployment.started) {
                RESERVED.remove(List.of(deployment.name(), deployment.model.getVersion()));
            }
        }
        claims.values().removeIf(Objects::isNull);
        return claims;
    }

    private static List<Arbiter.Claim> withReservations(Collection<Arbiter.Claim> ofReplicas) {
        RESERVED.values().removeIf(reservation -> reservation.until < Clock.now());
        List<Arbiter.Claim> claims = new ArrayList<>(ofReplicas);
        RESERVED.values().forEach(reservation -> claims.add(reservation.claim));
        return claims;
    }

    private static void tell(Replica replica, String control) {
        WorkerChannel worker = replica.answering();
        if (worker != null) {
            replica.tracker.told(worker.status, Clock.now());
            worker.tell(WorkerChannel.newJobId(), control);
        }
    }
}
