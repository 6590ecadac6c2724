package tsvllm.http;

import io.netty.channel.Channel;
import java.util.concurrent.atomic.AtomicLong;

/**
 * One connection's share of the memory for request bodies. A body counts from its first byte until
 * its reply ends, since the worker holds it for that long too.
 */
public final class BodyBudget {
    /** A quarter of the heap is a sixteenth of the RAM, and the worker makes a few copies. */
    static final long BUDGET =
            Math.max(2L * RequestGuard.MAX_BYTES, Runtime.getRuntime().maxMemory() / 4);

    /** Bodies up to this size always get in, so that large ones cannot crowd them out. */
    private static final int SMALL_BYTES = 64 << 10;

    private static final AtomicLong TOTAL = new AtomicLong();

    private long held;

    /**
     * Refuses to queue more for a worker that has stopped reading. A client that leaves gives back
     * its share, while its request stays in that queue.
     */
    public static void checkBacklog(Channel toWorker) throws Refusal {
        if (toWorker.isActive() && toWorker.bytesBeforeWritable() > BUDGET) {
            throw new Refusal(503, "worker_backlog", "The model's worker is not taking requests.");
        }
    }

    /** Counts more of a body that now has `size` bytes. False if there is no room for it. */
    boolean take(long bytes, long size) {
        held += bytes;
        return TOTAL.addAndGet(bytes) <= BUDGET || size <= SMALL_BYTES;
    }

    void release(long bytes) {
        long mine = Math.min(bytes, held);
        held -= mine;
        TOTAL.addAndGet(-mine);
    }

    void releaseAll() {
        release(held);
    }
}
