package tsvllm.workers;

import java.util.concurrent.atomic.AtomicInteger;

/** One KV cache that a request can be sent to: a worker, or one data-parallel rank of it. */
public final class Slot {
    public final WorkerChannel connection;
    public final int rank;
    final AtomicInteger open = new AtomicInteger();

    Slot(WorkerChannel connection, int rank) {
        this.connection = connection;
        this.rank = rank;
    }
}
