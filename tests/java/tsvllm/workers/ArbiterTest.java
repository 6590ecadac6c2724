package tsvllm.workers;

import static org.junit.Assert.assertEquals;
import static org.junit.Assert.assertNull;
import static org.junit.Assert.assertTrue;

import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.Random;
import java.util.Set;
import java.util.stream.Collectors;
import org.junit.Test;
import tsvllm.protocol.State;
import tsvllm.protocol.Status;

public class ArbiterTest {
    private static final double TURN_S = 10;

    private final List<Arbiter.Claim> claims = new ArrayList<>();

    private Arbiter.Claim add(String model, Arbiter.Use use, String device, double share) {
        Arbiter.Claim claim = new Arbiter.Claim(model, Map.of(device, share), use);
        claim.turnS = TURN_S;
        claims.add(claim);
        return claim;
    }

    private Arbiter.Claim serving(String model, double share, double idleS) {
        Arbiter.Claim claim = add(model, Arbiter.Use.SERVING, "gpu0", share);
        claim.idleS = idleS;
        return claim;
    }

    private Arbiter.Claim wanting(String model, double share, double ageS) {
        Arbiter.Claim claim = add(model, Arbiter.Use.WANTING, "gpu0", share);
        claim.ageS = ageS;
        return claim;
    }

    private String plan(int maxLoaded) {
        Arbiter.Plan plan = new Arbiter(maxLoaded).plan(claims);
        return "load " + names(plan.load) + " aside " + names(plan.stepAside);
    }

    private static List<String> names(Set<Arbiter.Claim> some) {
        return some.stream().map(claim -> claim.model).sorted().collect(Collectors.toList());
    }

    @Test
    public void whatFitsLoadsAndDisturbsNobody() {
        serving("a", 0.4, 99);
        wanting("b", 0.3, 2);
        wanting("c", 0.3, 1);
        assertEquals("load [b, c] aside []", plan(0));
    }

    @Test
    public void onlyTheLeastRecentlyUsedStepsAside() {
        serving("a", 0.3, 5);
        serving("b", 0.3, 50);
        serving("c", 0.3, 0);
        add("elsewhere", Arbiter.Use.SERVING, "gpu1", 0.9).idleS = 500;
        wanting("d", 0.3, 1);
        assertEquals("load [] aside [b]", plan(0));
    }

    @Test
    public void noSecondModelGoesWhileTheFirstIsLeaving() {
        add("a", Arbiter.Use.LEAVING, "gpu0", 0.5);
        serving("b", 0.5, 50);
        wanting("c", 0.5, 1);
        assertEquals("load [] aside []", plan(0));
    }

    @Test
    public void aBusyModelHasItsTurnAndNoMore() {
        Arbiter.Claim busy = serving("a", 0.9, Arbiter.IDLE_S / 2);
        wanting("b", 0.9, 100);
        busy.ageS = TURN_S - 1;
        assertEquals("load [] aside []", plan(0));
        busy.ageS = TURN_S;
        assertEquals("load [] aside [a]", plan(0));
    }

    @Test
    public void aSmallModelDoesNotTakeTheRoomThatALargeOneWaitsFor() {
        serving("a", 0.5, 0);
        wanting("large", 0.9, 2);
        wanting("small", 0.2, 1);
        add("elsewhere", Arbiter.Use.WANTING, "gpu1", 0.9);
        assertEquals("load [elsewhere] aside []", plan(0));
    }

    @Test
    public void maxLoadedCountsModelsAndNotReplicas() {
        serving("a", 0.1, 9);
        serving("a", 0.1, 8);
        wanting("b", 0.1, 1);
        assertEquals("load [b] aside []", plan(2));
        assertEquals("load [] aside [a, a]", plan(1));
    }

    @Test
    public void replicasLoadTogetherAsFarAsThereIsRoom() {
        wanting("a", 0.4, 1);
        add("a", Arbiter.Use.RESTING, "gpu0", 0.4);
        add("a", Arbiter.Use.RESTING, "gpu0", 0.4);
        add("b", Arbiter.Use.RESTING, "gpu0", 0.1);
        assertEquals("load [a, a] aside []", plan(0));
    }

    @Test
    public void aModelThatCanNeverFitIsToldWhyAndBlocksNobody() {
        add("pinned", Arbiter.Use.PINNED, "gpu0", 0.6);
        Arbiter.Claim large = wanting("large", 0.6, 2);
        Arbiter.Claim small = wanting("small", 0.3, 1);
        assertEquals("load [small] aside []", plan(0));
        assertTrue(new Arbiter(0).whyNever(large, claims).contains("(pinned) hold the memory"));
        assertNull(new Arbiter(0).whyNever(small, claims));
        assertTrue(new Arbiter(1).whyNever(small, claims).contains("--max-loaded"));
    }

    /** Workers that obey at random moments, and that always have requests. */
    @Test
    public void busyModelsNeverOverfillADeviceAndNoneStarves() {
        for (int seed = 0; seed < 30; seed++) {
            Random random = new Random(seed);
            int maxLoaded = 1 + random.nextInt(4);
            List<Status> workers = new ArrayList<>();
            List<ClaimTracker> seats = new ArrayList<>();
            for (int i = 0; i < 5; i++) {
                workers.add(ClaimTrackerTest.status(State.UNLOADED, true));
                workers.get(i).shares = Map.of("gpu0", 0.1 + 0.8 * random.nextDouble());
                seats.add(new ClaimTracker());
            }
            int[] servedAt = new int[5];
            boolean[] told = new boolean[5];
            double[] heardAt = new double[5];
            for (int now = 0; now < 1000; now++) {
                claims.clear();
                for (int i = 0; i < 5; i++) {
                    claims.add(seats.get(i).claim("m" + i, workers.get(i), heardAt[i], now));
                }
                Arbiter.Plan plan = new Arbiter(maxLoaded).plan(claims);
                for (int i = 0; i < 5; i++) {
                    Status worker = workers.get(i);
                    servedAt[i] = worker.state == State.READY ? now : servedAt[i];
                    assertTrue("seed " + seed, now - servedAt[i] < 200);
                    if (plan.load.contains(claims.get(i))
                            || plan.stepAside.contains(claims.get(i))) {
                        seats.get(i).told(worker, now);
                        told[i] = true;
                    } else if (random.nextInt(3) == 0) {
                        worker.state = next(worker.state, told[i]);
                        told[i] = false;
                        heardAt[i] = now;
                    }
                }
                List<Status> in = new ArrayList<>(workers);
                in.removeIf(worker -> worker.state == State.UNLOADED);
                assertTrue("seed " + seed, in.size() <= maxLoaded);
                assertTrue("seed " + seed,
                        in.stream().mapToDouble(w -> w.shares.get("gpu0")).sum() <= 1);
            }
        }
    }

    private static State next(State state, boolean told) {
        if (state == State.UNLOADED || state == State.READY) {
            return !told ? state : state == State.READY ? State.DRAINING : State.LOADING;
        }
        return state == State.LOADING ? State.READY : State.UNLOADED;
    }
}
