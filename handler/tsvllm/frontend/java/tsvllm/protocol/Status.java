package tsvllm.protocol;

import java.util.List;
import java.util.Map;

/** What a worker says of itself, at each change and once a second. `protocol.py` explains it. */
public final class Status extends Message {
    public State state = State.LOADING;
    public String cause = "";
    public List<String> key = List.of();
    public String step = "";
    public String lastFault = "";
    public List<String> names = List.of();
    public List<String> adapters = List.of();
    public List<String> routes = List.of();
    public int ranks = 1;
    public int waiting;
    public int engineDeaths;
    public boolean wantsRoom;
    public Map<String, Double> shares = Map.of();
    public long memoryBytes;
    public String standby = "";
    public boolean onDemand;
    public int maxInFlight = Integer.MAX_VALUE;
    public int retries = 5;
    public double drainTimeoutS = 30;
    public boolean accessLog;

    // These are 0, which turns each off, until the worker has said.
    public long maxBodyBytes;
    public double holdS;
    public double workerStallS;
}
