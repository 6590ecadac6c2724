package tsvllm.workers;

import java.util.List;
import java.util.Map;

/** Keeps a conversation where its KV cache is, and starts new ones on the least busy replica. */
public final class Balancer {
    public static final long NO_CONVERSATION = 0;

    private static final int REMEMBERED = 100_000;
    /** How many requests more than twice the idlest replica's make a replica overloaded. */
    private static final int SLACK = 8;

    private int turn;
    private final Map<Long, Slot> homes = new RecentMap<>(REMEMBERED);

    synchronized Slot pick(List<Slot> slots, long conversation) {
        int first = (turn + 1) % slots.size();
        Slot idlest = slots.get(first);
        for (Slot slot : slots) {
            idlest = slot.open.get() < idlest.open.get() ? slot : idlest;
        }
        Slot home = homes.get(conversation);
        if (slots.contains(home) && home.open.get() <= 2 * idlest.open.get() + SLACK
                && home.connection.jobs.count() < home.connection.status.maxInFlight) {
            return home;
        }
        turn = first;
        if (conversation != NO_CONVERSATION) {
            homes.put(conversation, idlest);
        }
        return idlest;
    }
}
