package tsvllm.protocol;

import java.util.List;

/** What a worker says of itself, at each change and once a second. `protocol.py` explains it. */
public final class Status extends Message {
    public State state = State.LOADING;
    public String cause = "";
    public List<String> key = List.of();
    public int order;
    public List<String> names = List.of();
    public List<String> adapters = List.of();
    public List<String> routes = List.of();
    public String adminRoutes = "";
    public int ranks = 1;

    public int running;
    public int waiting;
    public int engineDeaths;
    public boolean wantsRoom;
    public boolean onDemand;
    public int maxInFlight = Integer.MAX_VALUE;
    public int retries = 5;

    public boolean accessLog;

    // These are 0, which turns each off, until the worker has said.
    public long maxBodyBytes;
    public double holdS;
    public double workerStallS;
}
