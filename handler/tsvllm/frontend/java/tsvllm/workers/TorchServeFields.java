package tsvllm.workers;

import io.grpc.ServerCall;
import io.grpc.stub.ServerCallStreamObserver;
import io.netty.channel.Channel;
import io.netty.channel.ChannelHandlerContext;
import java.lang.reflect.Field;
import java.util.Arrays;
import java.util.List;
import java.util.Map;
import java.util.concurrent.atomic.AtomicReference;
import org.apache.logging.log4j.core.util.ReflectionUtil;
import org.pytorch.serve.job.GRPCJob;
import org.pytorch.serve.job.Job;
import org.pytorch.serve.job.RestJob;
import org.pytorch.serve.wlm.WorkerThread;
import tsvllm.auth.Caller;

/** Every private field of TorchServe 0.12.0 that the plugin touches. */
final class TorchServeFields {
    /** Gives the worker another list for its sockets, with those that it has already. */
    static void replaceSockets(WorkerThread worker, List<Channel> sockets) {
        List<Channel> earlier = get(worker, "backendChannel");
        earlier.forEach(sockets::add);
        ReflectionUtil.setFieldValue(field(worker.getClass(), "backendChannel"), worker, sockets);
    }

    static Thread thread(WorkerThread worker) {
        AtomicReference<Thread> thread = get(worker, "currentThread");
        return thread.get();
    }

    /** TorchServe never clears this, so a restarted worker would not count as loaded. */
    static void forgetLoad(WorkerThread worker) {
        ReflectionUtil.setFieldValue(field(worker.getClass(), "loadingFinished"), worker, false);
    }

    static Job takeJob(WorkerThread worker, String id) {
        Map<String, Job> jobs = get(get(worker, "aggregator"), "jobs_in_backend");
        return jobs.remove(id);
    }

    /** A workflow's job has no client, and so counts as anyone's. */
    static Caller callerOf(Job job) {
        if (job instanceof GRPCJob) {
            Object client = get(job, "predictionResponseObserver");
            client = client != null ? client : get(job, "modelInferResponseObserver");
            ServerCall<?, ?> call = get(client, "call");
            return call.getAttributes().get(Caller.OF_GRPC_CALL);
        }
        ChannelHandlerContext client = get(job, "ctx");
        return client == null ? Caller.ANYONE : client.channel().attr(Caller.OF_CHANNEL).get();
    }

    /** Job.isOpen() is inverted for gRPC, and throws for jobs with no client. */
    static boolean clientLeft(Job job) {
        if (job instanceof GRPCJob) {
            ServerCallStreamObserver<?> client = get(job, "predictionResponseObserver");
            return client != null && client.isCancelled();
        }
        return job instanceof RestJob && get(job, "ctx") != null && !job.isOpen();
    }

    @SuppressWarnings("unchecked")
    private static <T> T get(Object owner, String name) {
        return (T) ReflectionUtil.getFieldValue(field(owner.getClass(), name), owner);
    }

    private static Field field(Class<?> type, String name) {
        return Arrays.stream(type.getDeclaredFields())
                .filter(each -> each.getName().equals(name))
                .findAny()
                .orElseGet(() -> field(type.getSuperclass(), name));
    }
}
