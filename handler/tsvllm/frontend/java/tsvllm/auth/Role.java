package tsvllm.auth;

import com.google.gson.annotations.SerializedName;
import java.util.Locale;

/** What a key may do. */
public enum Role {
    /** Call models. */
    @SerializedName("user") USER,
    /** Everything. */
    @SerializedName("admin") ADMIN,
    /** Read /metrics. */
    @SerializedName("metrics") METRICS;

    @Override
    public String toString() {
        return name().toLowerCase(Locale.ROOT);
    }
}
