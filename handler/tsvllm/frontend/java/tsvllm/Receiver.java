package tsvllm;

import java.util.concurrent.Executor;
import org.pytorch.serve.util.messages.Predictions;

/** Whoever waits for a worker's reply. Both callbacks run on `executor()`. */
interface Receiver {
    Executor executor();

    void receive(Predictions part, boolean last);

    void fail(Refusal refusal);
}
