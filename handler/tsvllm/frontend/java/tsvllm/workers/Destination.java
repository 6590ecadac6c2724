package tsvllm.workers;

import tsvllm.http.Refusal;

/** Where a request is to go, as far as the request itself says. */
public final class Destination {
    public long conversation = Balancer.NO_CONVERSATION;
    /** The worker that holds a stored response that the request needs, or null. */
    public WorkerChannel home;

    private final boolean namesVersion;
    private Deployment deployment;

    public Destination(Deployment deployment, boolean namesVersion) {
        this.deployment = deployment;
        this.namesVersion = namesVersion;
    }

    Deployment deployment() {
        return deployment;
    }

    /** A request that is not with a worker goes to the version that has replaced its own. */
    void followUpgrade() {
        if (namesVersion || deployment.isDefault()) {
            return;
        }
        for (Deployment each : Registry.ours(true)) {
            if (each.name().equals(deployment.name())) {
                deployment = each;
            }
        }
    }

    boolean isTiedToHome() {
        return home != null && home.answers() && home.replica.deployment == deployment;
    }

    /** Null if the request is to wait in the plugin. */
    Slot pick() throws Refusal {
        return isTiedToHome() ? deployment.balancer.pick(home.slots, conversation)
                              : deployment.pick(conversation);
    }
}
