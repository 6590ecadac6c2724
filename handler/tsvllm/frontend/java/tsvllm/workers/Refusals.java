package tsvllm.workers;

import tsvllm.http.Refusal;
import tsvllm.protocol.Listing;

/** The errors for a request that no worker can answer. */
public final class Refusals {
    private Refusals() {}

    public static Refusal workerDied() {
        return new Refusal(503, "worker_died", "The model's worker stopped during this request.");
    }

    public static Refusal notReady(Deployment deployment) {
        String why =
                deployment.replicas.stream()
                        .findFirst()
                        .map(replica
                                -> replica.state()
                                        + (replica.cause().isEmpty() ? "" : "; " + replica.cause()))
                        .orElse("no workers");
        return new Refusal(
                503, "not_ready", "The model " + deployment.name() + " is not ready: " + why);
    }

    static Refusal removed(Deployment deployment) {
        return new Refusal(503, "removed", "The model " + deployment.name() + " was removed.");
    }

    public static Refusal noModels() {
        return new Refusal(503, "not_ready", "No tsvllm model is loaded yet.");
    }

    static Refusal cannotLoad(Deployment deployment, Listing listing) {
        String message = "The model " + deployment.name() + " cannot be loaded: " + listing.refusal;
        return listing.refusalLasts
                ? new Refusal(503, "no_room", message).with("x-should-retry", false)
                : new Refusal(503, "not_ready", message);
    }

    static Refusal full(int limit) {
        String message = "The model is busy with " + limit + " requests (limits.max_in_flight).";
        return new Refusal(429, "max_in_flight", message).with("retry-after", 1);
    }

    static Refusal killsWorkers() {
        String message = "This request kills the model's worker, so it is not run again.";
        return new Refusal(500, "kills_workers", message).with("x-should-retry", false);
    }

    public static Refusal draining() {
        return new Refusal(503, "draining", "The server is shutting down.");
    }

    public static Refusal cutByShutdown() {
        return new Refusal(503, "draining", "The server shut down before this request finished.");
    }
}
