package tsvllm.workers;

/** One KV cache that a request can be sent to: a worker, or one data-parallel rank of it. */
final class Slot {
    final WorkerChannel worker;
    final int rank;
    final Load open = new Load();

    Slot(WorkerChannel worker, int rank) {
        this.worker = worker;
        this.rank = rank;
    }
}
