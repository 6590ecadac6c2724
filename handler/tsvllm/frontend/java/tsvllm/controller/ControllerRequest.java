package tsvllm.controller;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.io.ByteArrayOutputStream;
import java.util.Base64;
import java.util.HashMap;
import java.util.Map;
import java.util.concurrent.Executor;
import org.pytorch.serve.util.messages.InputParameter;
import org.pytorch.serve.util.messages.Predictions;
import org.pytorch.serve.util.messages.RequestInput;
import tsvllm.auth.Caller;
import tsvllm.auth.Keys;
import tsvllm.http.Refusal;
import tsvllm.protocol.Header;
import tsvllm.routing.ModelChoice;
import tsvllm.workers.Deployment;
import tsvllm.workers.Forwarding;
import tsvllm.workers.Registry;
import tsvllm.workers.Sender;
import tsvllm.workers.WorkerChannel;

/**
 * A request of the controller's own, which gets its reply whole. It is either for one worker, or a
 * batch request, which is routed and checked as a client's is.
 */
final class ControllerRequest implements Sender {
    /** The batch requests by their calls' ids. Only the link's thread uses this. */
    private static final Map<Long, Forwarding> OPEN = new HashMap<>();

    private Map<String, String> headers;
    private String body;
    private String worker;
    private String model;
    private String key;

    private final transient ByteArrayOutputStream reply = new ByteArrayOutputStream();
    private transient long id;
    private transient int status;

    void start(long callId) {
        id = callId;
        RequestInput input = new RequestInput(WorkerChannel.newJobId());
        input.getHeaders().putAll(headers);
        input.addParameter(new InputParameter("body", Base64.getDecoder().decode(body)));
        Link.LOOP.execute(() -> {
            try {
                send(input);
            } catch (Refusal refusal) {
                fail(refusal);
            }
        });
    }

    private void send(RequestInput input) throws Refusal {
        if (!worker.isEmpty()) {
            Registry.responsiveWorker(worker).send(input, this);
            return;
        }
        Caller caller = Keys.named(key);
        Deployment chosen = ModelChoice.choose(caller, model, headers.get(Header.PATH), true);
        OPEN.put(id, new Forwarding(this, caller, input, chosen));
        OPEN.get(id).dispatch();
    }

    static void cancel(long callId) {
        Link.LOOP.execute(() -> {
            if (OPEN.containsKey(callId)) {
                OPEN.remove(callId).end();
            }
        });
    }

    @Override
    public Executor executor() {
        return Link.LOOP;
    }

    @Override
    public boolean hasBegun() {
        return status != 0;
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

    private void answer(int code, byte[] bytes) {
        OPEN.remove(id);
        String encoded = Base64.getEncoder().encodeToString(bytes);
        Link.send(Map.of("id", id, "answer", Map.of("status", code, "body", encoded)));
    }
}
