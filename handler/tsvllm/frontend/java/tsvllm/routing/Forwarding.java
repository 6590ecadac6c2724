package tsvllm.routing;

import java.util.concurrent.Executor;
import org.pytorch.serve.util.messages.Predictions;
import org.pytorch.serve.util.messages.RequestInput;
import tsvllm.http.BodyBudget;
import tsvllm.http.Exchange;
import tsvllm.http.Refusal;
import tsvllm.torchserve.StockMetrics;
import tsvllm.workers.Receiver;
import tsvllm.workers.Slot;

/** One client's request on its way to a worker, and the reply on its way back. */
final class Forwarding implements Receiver {
    private final Exchange exchange;
    private final Slot slot;
    private final long began = System.nanoTime();

    private Forwarding(Exchange exchange, Slot slot) {
        this.exchange = exchange;
        this.slot = slot;
    }

    static void start(Exchange exchange, Slot slot, RequestInput input) throws Refusal {
        if (!exchange.isDone()) {
            BodyBudget.checkBacklog(slot.connection.channel);
            exchange.onClientLeft(() -> slot.connection.cancel(exchange.jobId));
            slot.connection.send(input, new Forwarding(exchange, slot), slot);
        }
    }

    @Override
    public Executor executor() {
        return exchange.executor();
    }

    @Override
    public void receive(Predictions part, boolean last) {
        exchange.receive(part, last);
        if (last) {
            StockMetrics.inferred(
                    slot.connection.replica.deployment.model, System.nanoTime() - began);
        }
    }

    @Override
    public void fail(Refusal refusal) {
        exchange.fail(refusal);
    }
}
