package tsvllm.workers;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.util.Map;
import java.util.concurrent.Executor;
import org.pytorch.serve.job.GRPCJob;
import org.pytorch.serve.job.Job;
import org.pytorch.serve.util.messages.Predictions;
import org.pytorch.serve.util.messages.RequestInput;
import tsvllm.http.Refusal;

/** A job that came through TorchServe's own queue: gRPC, describe, a form, or one sent early. */
final class QueuedJob implements Receiver {
    private static final Executor AT_ONCE = Runnable::run;

    final Job job;
    private boolean started;

    QueuedJob(Job job) {
        this.job = job;
    }

    @Override
    public Executor executor() {
        return AT_ONCE;
    }

    @Override
    public void receive(Predictions part, boolean last) {
        if (job instanceof GRPCJob && part.getStatusCode() >= 400) {
            // TorchServe would hand an error's body to a gRPC client as a result.
            job.sendError(part.getStatusCode(), new String(part.getResp(), UTF_8));
            return;
        }
        started = true;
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
