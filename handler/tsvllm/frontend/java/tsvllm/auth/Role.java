package tsvllm.auth;

import java.util.Locale;

/** What a key may do. */
public enum Role {
    /** Call models. */
    USER,
    /** Everything. */
    ADMIN,
    /** Read /metrics. */
    METRICS;

    @Override
    public String toString() {
        return name().toLowerCase(Locale.ROOT);
    }
}
