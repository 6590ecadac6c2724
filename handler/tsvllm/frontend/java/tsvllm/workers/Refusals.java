package tsvllm.workers;

import tsvllm.http.Refusal;
import tsvllm.protocol.Listing;

/** The errors for a request that no worker can answer. */
public final class Refusals {
    static Refusal workerDied() {
        return new Refusal(503, "worker_died", "The model's worker stopped during this request.");
    }

    static Refusal notReady(Listing model) {
        return model.refusalLasts
                ? new Refusal(503, "no_room", model.whyNotReady).with("x-should-retry", false)
                : new Refusal(503, "not_ready", model.whyNotReady);
    }

    static Refusal removed(Deployment deployment) {
        return new Refusal(503, "removed", "The model " + deployment.name() + " was removed.");
    }

    public static Refusal noModels() {
        return new Refusal(503, "not_ready", "No tsvllm model is loaded yet.");
    }

    static Refusal full(int limit) {
        String message = "The model is busy with " + limit + " requests (limits.max_in_flight).";
        return new Refusal(429, "max_in_flight", message).with("retry-after", 1);
    }

    public static Refusal draining() {
        return new Refusal(503, "draining", "The server is shutting down.");
    }

    static Refusal cutByShutdown() {
        return new Refusal(503, "draining", "The server shut down before this request finished.");
    }
}
