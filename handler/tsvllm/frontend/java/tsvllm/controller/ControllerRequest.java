package tsvllm.controller;

import static java.nio.charset.StandardCharsets.UTF_8;

import io.netty.util.concurrent.DefaultEventExecutor;
import io.netty.util.concurrent.DefaultThreadFactory;
import java.io.ByteArrayOutputStream;
import java.util.Base64;
import java.util.Map;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.Executor;
import org.pytorch.serve.util.messages.InputParameter;
import org.pytorch.serve.util.messages.Predictions;
import org.pytorch.serve.util.messages.RequestInput;
import tsvllm.auth.Caller;
import tsvllm.http.Refusal;
import tsvllm.protocol.Header;
import tsvllm.routing.ModelChoice;
import tsvllm.workers.Deployment;
import tsvllm.workers.Destination;
import tsvllm.workers.Forwarding;
import tsvllm.workers.Refusals;
import tsvllm.workers.Sender;
import tsvllm.workers.WorkerChannel;

/** A request of the controller's own, and the whole reply to it. */
final class ControllerRequest implements Sender {
    private static final Map<Long, ControllerRequest> OPEN = new ConcurrentHashMap<>();
    private static final Executor THREAD =
            new DefaultEventExecutor(new DefaultThreadFactory("tsvllm-requests", true));

    private final RequestInput input = new RequestInput(WorkerChannel.newJobId());
    private final ByteArrayOutputStream reply = new ByteArrayOutputStream();
    private final CompletableFuture<Object> answered = new CompletableFuture<>();
    private int status;
    private volatile boolean cancelled;

    ControllerRequest(long id, Map<String, String> headers, String bodyInBase64) {
        input.getHeaders().putAll(headers);
        input.addParameter(new InputParameter("body", Base64.getDecoder().decode(bodyInBase64)));
        OPEN.put(id, this);
        answered.thenRun(() -> OPEN.remove(id));
    }

    /** For a line of a batch, which is routed and checked as a client's request is. */
    CompletableFuture<Object> toModel(String name, Caller caller) {
        THREAD.execute(() -> {
            try {
                String path = input.getHeaders().get(Header.PATH);
                Deployment chosen = ModelChoice.choose(caller, name, path, true);
                new Forwarding(this, caller, input, new Destination(chosen, false)).place();
            } catch (Refusal refusal) {
                fail(refusal);
            }
        });
        return answered;
    }

    /** For what concerns one worker, such as its metrics or the load of an adapter. */
    CompletableFuture<Object> toWorker(WorkerChannel worker) {
        if (worker.isResponsive()) {
            worker.send(input, this, null);
        } else {
            fail(Refusals.notReady(worker.replica.deployment)); // it would pile up on the socket
        }
        return answered;
    }

    static void cancel(long id) {
        ControllerRequest request = OPEN.remove(id);
        if (request != null) {
            request.cancelled = true;
        }
    }

    @Override
    public Executor executor() {
        return THREAD;
    }

    @Override
    public boolean hasBegun() {
        return status != 0;
    }

    @Override
    public boolean hasLeft() {
        return cancelled;
    }

    @Override
    public void receive(Predictions part, boolean last) {
        status = hasBegun() ? status : part.getStatusCode();
        reply.writeBytes(part.getResp());
        if (last) {
            answer(status, reply.toByteArray());
        }
    }

    @Override
    public void fail(Refusal refusal) {
        answer(refusal.status, refusal.json("").getBytes(UTF_8));
    }

    private void answer(int code, byte[] body) {
        answered.complete(Map.of("status", code, "body", Base64.getEncoder().encodeToString(body)));
    }
}
