package tsvllm.auth;

import java.util.Collection;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.TreeSet;
import tsvllm.http.Refusal;
import tsvllm.protocol.Header;
import tsvllm.torchserve.Jvm;

/** Who sent a request, as far as its key tells. The fields are those of the keys file. */
public final class Caller {
    /** Everyone, on a server that has no keys; also whoever holds a token of TorchServe's. */
    public static final Caller ANYONE = new Caller(null, Role.ADMIN);
    /** Someone with no good key. */
    public static final Caller VISITOR = new Caller(null, Role.USER);

    /** The key's name, or null if there is no key. */
    public final String name;
    public final Role role;
    public final double weight;
    /** Empty for all. */
    private final Set<String> models;
    /** 0 for no limit. */
    final long maxInFlight;
    final long tokensPerMinute;

    Caller(String name, Role role) {
        this(name, role, 1, Set.of(), 0, 0);
    }

    Caller(String name, Role role, double weight, Set<String> models, long maxInFlight,
            long tokensPerMinute) {
        this.name = name;
        this.role = role;
        this.weight = weight;
        this.models = models;
        this.maxInFlight = maxInFlight;
        this.tokensPerMinute = tokensPerMinute;
    }

    /** A model has several names, and a key may list any of them. Its adapters come with it. */
    public boolean mayUse(Collection<String> modelNames) {
        return models.isEmpty() || modelNames.stream().anyMatch(models::contains);
    }

    public void checkModel(List<String> modelNames) throws Refusal {
        if (!mayUse(modelNames)) {
            String allowed = String.join(", ", new TreeSet<>(models));
            throw new Refusal(403, "key_models",
                    "The key '" + name + "' may use only these models: " + allowed + ".");
        }
    }

    /** Tells the worker whose request this is. */
    public void writeHeaders(Map<String, String> headers) {
        if (name != null) {
            headers.put(Header.KEY, name);
            headers.put(Header.KEY_WEIGHT, String.valueOf(weight));
        }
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
