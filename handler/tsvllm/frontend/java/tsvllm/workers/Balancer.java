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

    private final Cache<Long, Rank> homes = CacheBuilder.newBuilder().maximumSize(100_000).build();
    private int turn;

    synchronized Rank pick(List<Rank> ranks, long conversation, boolean isBatch, int rankLimit) {
        int first = (turn + 1) % ranks.size();
        Rank idlest = ranks.get(first);
        for (Rank rank : ranks) {
            idlest = rank.open.rivals(isBatch) < idlest.open.rivals(isBatch) ? rank : idlest;
        }
        Rank home = homes.getIfPresent(conversation);
        if (home != null && ranks.contains(home)
                && home.open.interactive <= 2 * idlest.open.interactive + SLACK
                && home.open.interactive < rankLimit) {
            return home;
        }
        turn = first;
        if (conversation != NO_CONVERSATION) {
            homes.put(conversation, idlest);
        }
        return idlest;
    }
}
