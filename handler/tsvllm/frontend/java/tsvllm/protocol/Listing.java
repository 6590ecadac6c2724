package tsvllm.protocol;

import java.util.Map;

/** What the controller says of one version of a model, which holds while it has no worker too. */
public final class Listing {
    /** Its names, routes and limits, in the form in which a worker gives them. */
    public Status status;
    /** It gets no new requests, since it is not whole yet or is being removed. */
    public boolean hidden;
    /** How many workers to start for a request that finds none. */
    public int replicas;
    /** Whether a request would load it. */
    public boolean wakes;
    /** Whether a new worker lacks adapters until it has had its first order. */
    public boolean needsOrder;
    /** Why it cannot be loaded now, or empty. */
    public String refusal;
    /** Whether that will hold for a retry too. */
    public boolean refusalLasts;
    /** The replies, by route, that need no worker. */
    public Map<String, String> pages;
}
