package tsvllm.workers;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.io.ByteArrayOutputStream;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.Executor;
import java.util.concurrent.TimeUnit;
import java.util.stream.Collectors;
import org.pytorch.serve.util.messages.InputParameter;
import org.pytorch.serve.util.messages.Predictions;
import org.pytorch.serve.util.messages.RequestInput;
import tsvllm.http.Refusal;
import tsvllm.protocol.Control;

/** A request that the plugin itself puts to one worker, and the whole reply to it. */
public final class OwnRequest implements Receiver {
    /** 0 if the worker died or took too long. */
    public int status;
    public String contentType = "";

    private final ByteArrayOutputStream body = new ByteArrayOutputStream();
    private final CompletableFuture<OwnRequest> answered = new CompletableFuture<>();

    private OwnRequest() {}

    public static CompletableFuture<OwnRequest> ask(
            WorkerChannel worker, Map<String, String> headers, byte[] body, int patienceS) {
        RequestInput input = new RequestInput(WorkerChannel.newJobId());
        input.getHeaders().putAll(headers);
        input.addParameter(new InputParameter("body", body));
        OwnRequest request = new OwnRequest();
        worker.send(input, request, null);
        return request.answered.completeOnTimeout(new OwnRequest(), patienceS, TimeUnit.SECONDS)
                .whenComplete(
                        (any, error) -> worker.takeBack(input.getRequestId(), Control.CANCEL));
    }

    /** The answers are in the order of the workers. */
    public static CompletableFuture<List<OwnRequest>> askAll(
            List<WorkerChannel> workers, Map<String, String> headers, byte[] body, int patienceS) {
        List<CompletableFuture<OwnRequest>> asked = new ArrayList<>();
        workers.forEach(worker -> asked.add(ask(worker, headers, body, patienceS)));
        return CompletableFuture.allOf(asked.toArray(new CompletableFuture<?>[0]))
                .thenApply(all
                        -> asked.stream().map(each -> each.join()).collect(Collectors.toList()));
    }

    public String text() {
        return body.toString(UTF_8);
    }

    @Override
    public Executor executor() {
        return Runnable::run;
    }

    @Override
    public void receive(Predictions part, boolean last) {
        if (status == 0) {
            status = part.getStatusCode();
            contentType = part.getContentType();
        }
        body.writeBytes(part.getResp());
        if (last) {
            answered.complete(this);
        }
    }

    @Override
    public void fail(Refusal refusal) {
        answered.complete(new OwnRequest());
    }
}
