package tsvllm.auth;

import java.util.Collection;
import java.util.Map;
import java.util.Set;
import tsvllm.protocol.Header;
import tsvllm.torchserve.Jvm;

/** Who sent a request, as far as its key tells. */
public final class Caller {
    /** Everyone, on a server that has no keys. */
    public static final Caller ANYONE = new Caller(null, Role.ADMIN);
    /** Someone with no key, on a route that needs none. */
    public static final Caller VISITOR = new Caller(null, Role.USER);

    /** The key's name, or null if there is no key. */
    public final String name;
    public final Role role;
    public final double weight = 1;
    private final Set<String> models = Set.of();

    Caller(String name, Role role) {
        this.name = name;
        this.role = role;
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
    }

    /** Logs a change to the set of models, under the key's name. */
    public void logChange(String change) {
        Jvm.LOG.info("change key={} {}", name == null ? "-" : name, change);
    }
}
