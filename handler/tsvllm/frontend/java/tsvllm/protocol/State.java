package tsvllm.protocol;

import com.google.gson.annotations.SerializedName;
import java.util.Locale;

/** Where one replica's engine stands. */
public enum State {
    @SerializedName("unloaded") UNLOADED,
    @SerializedName("loading") LOADING,
    @SerializedName("ready") READY,
    @SerializedName("asleep") ASLEEP,
    @SerializedName("rebuilding") REBUILDING,
    @SerializedName("draining") DRAINING,
    @SerializedName("failed") FAILED;

    @Override
    public String toString() {
        return name().toLowerCase(Locale.ROOT);
    }
}
