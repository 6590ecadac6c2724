package tsvllm.protocol;

import java.util.List;

/** What a worker says of itself. */
public final class Status extends Message {
    /** loading, ready, rebuilding, failed or gave_up. */
    public String state = "loading";

    public String cause = "";
    /** The path of the YAML key at fault, if one is. */
    public List<String> key = List.of();

    public List<String> names = List.of();
    public List<String> adapters = List.of();
    public List<String> routes = List.of();
    public int ranks = 1;
    public int maxInFlight = Integer.MAX_VALUE;
    /** 0 until the worker has said. */
    public long maxBodyBytes;
    public int retries = 5;
    public double drainTimeoutS = 30;
    public boolean accessLog;
}
