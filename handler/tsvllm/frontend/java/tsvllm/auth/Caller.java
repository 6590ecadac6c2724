package tsvllm.auth;

import io.grpc.Attributes;
import io.netty.util.AttributeKey;
import java.util.Collection;
import java.util.Map;
import java.util.Set;
import tsvllm.protocol.Header;
import tsvllm.protocol.Message;
import tsvllm.torchserve.Jvm;

/** Who sent a request, as far as its key tells. The controller fills in a named key's fields. */
public final class Caller {
    /** Everyone, on a server that has no keys; also whoever holds a token of TorchServe's. */
    public static final Caller ANYONE = new Caller(null, Role.ADMIN);
    /** Someone with no good key. */
    public static final Caller VISITOR = new Caller(null, Role.USER);

    // TorchServe's own queue keeps no record of who sent a job, so its connection or call does.
    public static final AttributeKey<Caller> OF_CHANNEL = AttributeKey.valueOf("tsvllm.caller");
    public static final Attributes.Key<Caller> OF_GRPC_CALL =
            Attributes.Key.create("tsvllm.caller");

    /** The tighter of the key's budgets for the day and the month. */
    static final class Budget {
        /** It is used up once the key has spent this many tokens since the server started. */
        long stopAt;
        String problem;
        double resetsAt;
    }

    /** The key's name, or null if there is no key. */
    public String name;
    Role role;
    /** Null unless the key is from the keys file. */
    String sha256;
    /** Null for the caches that the fixed keys share. */
    String cacheScope;
    /** Whether a batch runs under the key's name, and so goes on when the key is rotated. */
    boolean isBatch;
    double weight = 1;
    /** Empty for all. */
    Set<String> models = Set.of();
    // For each of these, 0 or null is no limit.
    long maxInFlight;
    long tokensPerMinute;
    double expiresAt;
    Budget budget;
    /**
     * When the key's usage from before the server last stopped will no longer count against
     * `tokensPerMinute`.
     */
    double rateResetsAt;

    Caller(String name, Role role) {
        this.name = name;
        this.role = role;
    }

    boolean isFromFile() {
        return sha256 != null;
    }

    Caller forBatch() {
        Caller copy = Message.JSON.fromJson(Message.JSON.toJsonTree(this), Caller.class);
        copy.isBatch = true;
        return copy;
    }

    /** A model has several names, and a key may list any of them. Its adapters come with it. */
    public boolean mayUse(Collection<String> modelNames) {
        return models.isEmpty() || modelNames.stream().anyMatch(models::contains);
    }

    /** Tells the worker whose request this is. */
    public void writeHeaders(Map<String, String> headers) {
        if (name != null) {
            headers.put(Header.KEY, name);
            headers.put(Header.KEY_WEIGHT, String.valueOf(weight));
        }
        if (cacheScope != null) {
            headers.put(Header.CACHE_SCOPE, cacheScope);
        }
    }

    /** Tells the controller whose request this is. */
    public String json() {
        return Message.JSON.toJson(Map.of("name", name == null ? "" : name, "role",
                this == VISITOR ? "visitor" : role, "models", models));
    }

    /** Logs a change to the set of models, under the key's name. */
    public void logChange(String change) {
        Jvm.LOG.info("change key={} {}", this, change);
    }

    @Override
    public String toString() {
        return name == null ? "-" : name;
    }
}
