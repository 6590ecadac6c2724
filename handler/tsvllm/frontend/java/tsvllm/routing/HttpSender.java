package tsvllm.routing;

import java.util.concurrent.CompletableFuture;
import java.util.concurrent.Executor;
import java.util.function.BooleanSupplier;
import org.pytorch.serve.util.messages.Predictions;
import tsvllm.http.Exchange;
import tsvllm.http.Pipeline;
import tsvllm.http.Refusal;
import tsvllm.workers.Sender;

/** The sender of a request that the plugin took from HTTP itself. */
final class HttpSender implements Sender {
    private final Exchange exchange;
    private final BooleanSupplier asksForStream;
    /** Most requests never wait, so the body is read for this only once one does. */
    private CompletableFuture<Boolean> streams;

    HttpSender(Exchange exchange, BooleanSupplier asksForStream) {
        this.exchange = exchange;
        this.asksForStream = asksForStream;
    }

    @Override
    public Executor executor() {
        return exchange.executor();
    }

    @Override
    public void receive(Predictions part, boolean last) {
        exchange.receive(part, last);
    }

    @Override
    public void fail(Refusal refusal) {
        exchange.fail(refusal);
    }

    @Override
    public boolean hasBegun() {
        return exchange.hasBegun();
    }

    @Override
    public boolean hasLeft() {
        return exchange.isDone();
    }

    @Override
    public void keepWaiting() {
        if (streams == null) {
            streams =
                    CompletableFuture.supplyAsync(asksForStream::getAsBoolean, Pipeline.SLOW_WORK);
        }
        streams.thenAcceptAsync(yes -> {
            if (yes) {
                exchange.keepWaiting();
            }
        }, executor());
    }
}
