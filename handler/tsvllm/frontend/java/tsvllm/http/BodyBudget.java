package tsvllm.http;

import io.netty.channel.Channel;
import java.util.concurrent.atomic.AtomicLong;
import tsvllm.torchserve.Jvm;
import tsvllm.workers.Registry;

/**
 * One request's share of the memory for request bodies. A body counts from its first byte until
 * its reply ends, since the worker holds it for that long too.
 */
public final class BodyBudget {
    private static final long MAX_REQUEST_SIZE =
            Long.parseLong(Jvm.setting("max_request_size", "6553500").trim());
    /** Bodies up to this size always get in, so that large ones cannot crowd them out. */
    private static final int SMALL_BYTES = 64 << 10;
    /** A quarter of the heap is a sixteenth of the RAM, and the worker makes a few copies. */
    private static final long SHARE_OF_HEAP = Runtime.getRuntime().maxMemory() / 4;

    private static final AtomicLong TOTAL = new AtomicLong();

    private final long maxBytes = largestBody();
    private long held;

    BodyBudget(long declaredBytes) throws Refusal {
        checkSize(declaredBytes);
    }

    /** Under `tsvllm serve` the models decide. Elsewhere TorchServe's own setting does. */
    private static long largestBody() {
        long ofModels = Jvm.SUPERVISED ? Registry.table.maxBodyBytes : 0;
        return ofModels > 0 ? Math.min(ofModels, Integer.MAX_VALUE) : MAX_REQUEST_SIZE;
    }

    private static long budget() {
        return Math.max(2 * largestBody(), SHARE_OF_HEAP);
    }

    private void checkSize(long size) throws Refusal {
        if (size > maxBytes) {
            String limit = maxBytes + " bytes (limits.max_body_bytes, max_request_size).";
            throw new Refusal(413, "too_large", "The body is over " + limit);
        }
    }

    /**
     * Refuses to queue more for a worker that has stopped reading. A client that leaves gives back
     * its share, while its request stays in that queue.
     */
    public static void checkBacklog(Channel toWorker) throws Refusal {
        if (toWorker.isActive() && toWorker.bytesBeforeWritable() > budget()) {
            throw new Refusal(503, "worker_backlog", "The model's worker is not taking requests.");
        }
    }

    /** Counts more of the body. */
    void take(long bytes) throws Refusal {
        held += bytes;
        long total = TOTAL.addAndGet(bytes);
        checkSize(held);
        if (held > SMALL_BYTES && total > budget()) {
            String problem = "Large requests fill the " + budget() + " bytes for bodies.";
            throw new Refusal(429, "body_memory", problem);
        }
    }

    void release() {
        TOTAL.addAndGet(-held);
    }
}
