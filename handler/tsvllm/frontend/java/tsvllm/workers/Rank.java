package tsvllm.workers;

/** One data-parallel rank of a worker, with a KV cache of its own. Most workers have just one. */
final class Rank {
    final WorkerChannel worker;
    final int number;
    final Load open = new Load();

    Rank(WorkerChannel worker, int number) {
        this.worker = worker;
        this.number = number;
    }
}
