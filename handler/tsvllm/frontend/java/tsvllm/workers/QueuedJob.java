package tsvllm.workers;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.util.Map;
import java.util.concurrent.Executor;
import org.pytorch.serve.job.GRPCJob;
import org.pytorch.serve.job.Job;
import org.pytorch.serve.util.messages.Predictions;
import org.pytorch.serve.util.messages.RequestInput;
import tsvllm.http.Refusal;
import tsvllm.protocol.Header;

/** A job that came through TorchServe's own queue: gRPC, describe, a form, or one sent early. */
final class QueuedJob implements Sender {
    private final Job job;
    private final Executor executor;
    private volatile boolean started;

    QueuedJob(Job job, Executor executor) {
        this.job = job;
        this.executor = executor;
    }

    @Override
    public Executor executor() {
        return executor;
    }

    @Override
    public boolean hasBegun() {
        return started;
    }

    @Override
    public boolean hasLeft() {
        return TorchServeFields.clientLeft(job);
    }

    @Override
    public void receive(Predictions part, boolean last) {
        if (part.getHeaders().containsKey(Header.KEEP_ALIVE)) {
            return; // TorchServe could not send the reply's own head after a comment
        }
        started = true;
        part.getHeaders().keySet().removeIf(name -> name.startsWith(":"));
        if (job instanceof GRPCJob && part.getStatusCode() >= 400) {
            // TorchServe would hand an error's body to a gRPC client as a result.
            job.sendError(part.getStatusCode(), new String(part.getResp(), UTF_8));
            return;
        }
        job.response(part.getResp(), part.getContentType(), part.getStatusCode(),
                part.getReasonPhrase(), part.getHeaders());
    }

    @Override
    public void fail(Refusal refusal) {
        if (started && !(job instanceof GRPCJob)) {
            byte[] event = refusal.event("").getBytes(UTF_8);
            job.response(event, "", 200, "OK", Map.of(RequestInput.TS_STREAM_NEXT, "false"));
        } else {
            job.sendError(refusal.status, refusal.getMessage());
        }
    }
}
