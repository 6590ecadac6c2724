package tsvllm.workers;

import java.util.ArrayList;
import java.util.Comparator;
import java.util.HashMap;
import java.util.HashSet;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.stream.Collectors;

/**
 * Decides which replicas that are on demand may load, and which must step aside for them.
 *
 * <p>Those that want room are served in the order in which they asked. It keeps no state and has no
 * clock: {@link Room} tells it how things stand, and carries out the plan.
 */
final class Arbiter {
    /** A client that sends one request after another leaves shorter gaps than this. */
    static final double IDLE_S = 0.5;

    private static final double ROUNDING = 1e-6;

    /** How one replica stands towards the memory that it takes when it is loaded. */
    enum Use {
        /** It is not on demand, so it never gives its memory up. */
        PINNED,
        /** It holds none and wants none. */
        RESTING,
        WANTING,
        /** It is loading or being rebuilt, and cannot step aside yet. */
        ARRIVING,
        SERVING,
        LEAVING
    }

    /** What the arbiter needs to know of one replica. */
    static final class Claim {
        final String model;
        final Map<String, Double> shares;
        final Use use;
        /** How long it has had this use. */
        double ageS;
        /** 0 while it has open requests. */
        double idleS;
        /** How long it may go on serving while others wait. */
        double turnS;

        Claim(String model, Map<String, Double> shares, Use use) {
            this.model = model;
            this.shares = shares;
            this.use = use;
        }

        private boolean mayStepAsideNow() {
            return use == Use.SERVING && (idleS >= IDLE_S || ageS >= turnS);
        }
    }

    static final class Plan {
        final Set<Claim> load = new HashSet<>();
        final Set<Claim> stepAside = new HashSet<>();
    }

    /** The idle go first, the longest idle before the others; then the longest in place. */
    private static final Comparator<Claim> FIRST_TO_GO =
            Comparator.<Claim, Boolean>comparing(claim -> claim.use != Use.LEAVING)
                    .thenComparing(claim -> claim.use != Use.SERVING)
                    .thenComparing(claim -> - claim.idleS)
                    .thenComparing(claim -> - claim.ageS);

    private final int maxLoaded;

    /** `maxLoaded` counts models, not replicas. 0 is no limit. */
    Arbiter(int maxLoaded) {
        this.maxLoaded = maxLoaded > 0 ? maxLoaded : Integer.MAX_VALUE;
    }

    Plan plan(List<Claim> claims) {
        Plan plan = new Plan();
        // Room that an earlier claim waits for is not there for a later one to take.
        List<Claim> fixed = having(claims, Use.PINNED);
        List<Claim> movable = having(claims, Use.ARRIVING, Use.SERVING, Use.LEAVING);
        movable.sort(FIRST_TO_GO);
        List<Claim> wanting = having(claims, Use.WANTING);
        wanting.sort(Comparator.comparing(claim -> - claim.ageS));
        for (Claim wanted : wanting) {
            if (whyNever(wanted, claims) != null) {
                continue;
            }
            if (fits(wanted, fixed, movable)) {
                plan.load.add(wanted);
            } else if (fits(wanted, fixed, List.of())) {
                makeRoom(wanted, fixed, movable, plan);
            }
            fixed.add(wanted);
        }
        // A model's other replicas load with it, if that costs no other model its place.
        for (Claim resting : having(claims, Use.RESTING)) {
            boolean siblingLoads = plan.load.stream().anyMatch(c -> c.model.equals(resting.model));
            if (siblingLoads && fits(resting, fixed, movable)) {
                plan.load.add(resting);
                fixed.add(resting);
            }
        }
        return plan;
    }

    /** Null if the claim fits once every replica that is on demand has stepped aside. */
    String whyNever(Claim wanted, List<Claim> claims) {
        List<Claim> pinned = having(claims, Use.PINNED);
        if (fits(wanted, pinned, List.of())) {
            return null;
        }
        String names =
                pinned.stream().map(c -> c.model).distinct().collect(Collectors.joining(", "));
        String limit = fitsInMemory(wanted, pinned) ? "the places of --max-loaded" : "the memory";
        return "models that are not on demand (" + names + ") hold " + limit + " that it needs";
    }

    private void makeRoom(Claim wanted, List<Claim> fixed, List<Claim> movable, Plan plan) {
        List<Claim> staying = new ArrayList<>();
        List<Claim> going = new ArrayList<>();
        for (int i = movable.size() - 1; i >= 0; i--) {
            staying.add(movable.get(i));
            if (!fits(wanted, fixed, staying)) {
                going.add(staying.remove(staying.size() - 1));
            }
        }
        // None goes before all can: it would stand idle for nothing, or ask for its place again.
        if (going.stream().allMatch(c -> c.use == Use.LEAVING || c.mayStepAsideNow())) {
            plan.stepAside.addAll(having(going, Use.SERVING));
        }
    }

    private boolean fits(Claim wanted, List<Claim> some, List<Claim> more) {
        List<Claim> others = new ArrayList<>(some);
        others.addAll(more);
        Set<String> models = others.stream().map(c -> c.model).collect(Collectors.toSet());
        boolean hasPlace = models.contains(wanted.model) || models.size() < maxLoaded;
        return hasPlace && fitsInMemory(wanted, others);
    }

    private static boolean fitsInMemory(Claim wanted, List<Claim> others) {
        Map<String, Double> taken = new HashMap<>();
        others.forEach(c -> c.shares.forEach((device, n) -> taken.merge(device, n, Double::sum)));
        // Alone on a device it may always try: a share can be an estimate, and vLLM decides.
        taken.keySet().retainAll(wanted.shares.keySet());
        return taken.keySet().stream().allMatch(
                device -> taken.get(device) + wanted.shares.get(device) <= 1 + ROUNDING);
    }

    private static List<Claim> having(List<Claim> claims, Use... uses) {
        List<Claim> found = new ArrayList<>(claims);
        found.removeIf(claim -> !List.of(uses).contains(claim.use));
        return found;
    }
}
