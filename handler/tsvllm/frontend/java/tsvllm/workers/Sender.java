package tsvllm.workers;

import java.util.Map;
import tsvllm.protocol.Row;

/** The sender of a request, over HTTP or through TorchServe's own queue. */
public interface Sender extends Receiver {
    /** False until it has had a part of the reply. Until then, any replica can answer it. */
    boolean hasBegun();

    /** The row to fill in if the plugin ends the request. */
    default Row row(String job, String id) {
        return new Row(job, id);
    }

    default boolean hasLeft() {
        return false;
    }

    /** Also true while it is unclear whether a client has left or has only finished sending. */
    default boolean mayHaveLeft() {
        return hasLeft();
    }

    /** Shows a client that waits for a stream that its connection is alive. */
    default void keepWaiting() {}

    /** Sets headers for the reply, if its kind of reply has any. */
    default void addHeaders(Map<String, String> headers) {}
}
