package tsvllm.workers;

import com.google.common.cache.Cache;
import com.google.common.cache.CacheBuilder;
import java.util.List;

/** Keeps a conversation where its KV cache is, and starts new ones on the least busy replica. */
public final class Balancer {
    public static final long NO_CONVERSATION = 0;

    /**
     * A replica is overloaded if it has more than twice the idlest one's requests, plus this many.
     */
    private static final int SLACK = 8;

    private final Cache<Long, Slot> homes = CacheBuilder.newBuilder().maximumSize(100_000).build();
    private int turn;

    synchronized Slot pick(List<Slot> slots, long conversation, boolean isBatch, int slotLimit) {
        int first = (turn + 1) % slots.size();
        Slot idlest = slots.get(first);
        for (Slot slot : slots) {
            idlest = slot.open.rivals(isBatch) < idlest.open.rivals(isBatch) ? slot : idlest;
        }
        Slot home = homes.getIfPresent(conversation);
        if (home != null && slots.contains(home)
                && home.open.people <= 2 * idlest.open.people + SLACK
                && home.open.people < slotLimit) {
            return home;
        }
        turn = first;
        if (conversation != NO_CONVERSATION) {
            homes.put(conversation, idlest);
        }
        return idlest;
    }
}
