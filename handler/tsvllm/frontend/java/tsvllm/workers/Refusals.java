package tsvllm.workers;

import tsvllm.http.Refusal;

/** The errors that a stop or the death of a worker causes. */
public final class Refusals {
    private Refusals() {}

    public static Refusal workerDied() {
        return new Refusal(503, "worker_died", "The model's worker stopped during this request.");
    }

    public static Refusal draining() {
        return new Refusal(503, "draining", "The server is shutting down.");
    }

    public static Refusal cutByShutdown() {
        return new Refusal(503, "draining", "The server shut down before this request finished.");
    }
}
