package tsvllm.workers;

import java.util.concurrent.Executor;
import org.pytorch.serve.util.messages.Predictions;
import tsvllm.http.Refusal;

/** Whoever waits for a worker's reply. */
public interface Receiver {
    /** Where `receive` and `fail` are to run. */
    Executor executor();

    void receive(Predictions part, boolean last);

    void fail(Refusal refusal);
}
