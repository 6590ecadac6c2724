package tsvllm;

import java.util.concurrent.atomic.AtomicInteger;

/** One KV cache that a request can be sent to: a worker, or one data-parallel rank of it. */
final class Slot {
    final Link link;
    final int rank;
    final AtomicInteger open = new AtomicInteger();

    Slot(Link link, int rank) {
        this.link = link;
        this.rank = rank;
    }
}
