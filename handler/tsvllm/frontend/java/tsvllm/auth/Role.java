package tsvllm.auth;

/** What a key may do. */
public enum Role {
    /** Call models. */
    USER,
    /** Everything. */
    ADMIN,
    /** Read /metrics. */
    METRICS
}
