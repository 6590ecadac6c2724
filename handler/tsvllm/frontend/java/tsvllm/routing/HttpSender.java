package tsvllm.routing;

import java.util.Map;
import java.util.Optional;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.Executor;
import java.util.function.Supplier;
import org.pytorch.serve.util.messages.Predictions;
import tsvllm.http.Exchange;
import tsvllm.http.Pipeline;
import tsvllm.http.Refusal;
import tsvllm.workers.Sender;

/** The sender of a request that the plugin took from HTTP itself. */
final class HttpSender implements Sender {
    private final Exchange exchange;
    private final Supplier<BodyFields> fields;
    private final boolean alwaysStreams;
    /** Most requests never wait, so the body is read for this only once one does. */
    private CompletableFuture<Boolean> streams;

    HttpSender(Exchange exchange, Supplier<BodyFields> fields, boolean alwaysStreams) {
        this.exchange = exchange;
        this.fields = fields;
        this.alwaysStreams = alwaysStreams;
    }

    @Override
    public Executor executor() {
        return exchange.executor();
    }

    @Override
    public void receive(Predictions part, boolean last) {
        String name = part.getStatusCode() == 404 && last ? fields.get().model : null;
        Optional<String> near =
                name == null ? Optional.empty() : ModelChoice.nearest(name, exchange.caller);
        if (near.isPresent() && !near.get().equals(name)) {
            exchange.fail(ModelChoice.unknown(name, exchange.caller)); // vLLM's 404 has no hint
        } else {
            exchange.receive(part, last);
        }
    }

    @Override
    public void addHeaders(Map<String, String> headers) {
        exchange.addHeaders(headers);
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
    public boolean mayHaveLeft() {
        return exchange.hasClosedItsSide();
    }

    @Override
    public void keepWaiting() {
        if (streams == null) {
            streams = CompletableFuture.supplyAsync(
                    () -> alwaysStreams || fields.get().stream, Pipeline.SLOW_WORK);
        }
        streams.thenAcceptAsync(yes -> {
            if (yes) {
                exchange.keepWaiting();
            }
        }, executor());
    }
}
