package tsvllm.workers;

import io.grpc.ServerCall;
import io.grpc.stub.ServerCallStreamObserver;
import io.netty.channel.Channel;
import io.netty.channel.ChannelHandlerContext;
import java.lang.reflect.Field;
import java.util.List;
import java.util.Map;
import java.util.concurrent.atomic.AtomicReference;
import org.pytorch.serve.job.GRPCJob;
import org.pytorch.serve.job.Job;
import org.pytorch.serve.job.RestJob;
import org.pytorch.serve.wlm.AsyncBatchAggregator;
import org.pytorch.serve.wlm.AsyncWorkerThread;
import org.pytorch.serve.wlm.WorkerThread;
import tsvllm.auth.Caller;

/** Every private field of TorchServe 0.12.0 that the plugin touches. */
final class TorchServeFields {
    private static final Field CHANNELS = field(WorkerThread.class, "backendChannel");
    private static final Field THREAD = field(WorkerThread.class, "currentThread");
    private static final Field AGGREGATOR = field(WorkerThread.class, "aggregator");
    private static final Field LOADED = field(AsyncWorkerThread.class, "loadingFinished");
    private static final Field JOBS = field(AsyncBatchAggregator.class, "jobs_in_backend");
    private static final Field REST_CLIENT = field(RestJob.class, "ctx");
    private static final Field GRPC_CLIENT = field(GRPCJob.class, "predictionResponseObserver");
    private static final Field KSERVE_CLIENT = field(GRPCJob.class, "modelInferResponseObserver");

    private TorchServeFields() {}

    /** Gives the worker another list for its sockets, with those that it has already. */
    static void replaceSockets(WorkerThread worker, List<Channel> sockets) {
        TorchServeFields.<List<Channel>>get(CHANNELS, worker).forEach(sockets::add);
        set(CHANNELS, worker, sockets);
    }

    static Thread thread(WorkerThread worker) {
        return TorchServeFields.<AtomicReference<Thread>>get(THREAD, worker).get();
    }

    /** TorchServe never clears this, so a restarted worker would not count as loaded. */
    static void forgetLoad(WorkerThread worker) {
        set(LOADED, worker, false);
    }

    static Job takeJob(WorkerThread worker, String id) {
        return TorchServeFields.<Map<String, Job>>get(JOBS, get(AGGREGATOR, worker)).remove(id);
    }

    /** A workflow's job has no client, and so counts as anyone's. */
    static Caller callerOf(Job job) {
        if (job instanceof GRPCJob) {
            Object client = get(get(GRPC_CLIENT, job) != null ? GRPC_CLIENT : KSERVE_CLIENT, job);
            ServerCall<?, ?> call = get(field(client.getClass(), "call"), client);
            return call.getAttributes().get(Caller.OF_GRPC_CALL);
        }
        ChannelHandlerContext client = get(REST_CLIENT, job);
        return client == null ? Caller.ANYONE : client.channel().attr(Caller.OF_CHANNEL).get();
    }

    /** Job.isOpen() is inverted for gRPC, and throws for jobs with no client. */
    static boolean clientLeft(Job job) {
        if (job instanceof GRPCJob) {
            ServerCallStreamObserver<?> client = get(GRPC_CLIENT, job);
            return client != null && client.isCancelled();
        }
        return job instanceof RestJob && get(REST_CLIENT, job) != null && !job.isOpen();
    }

    private static Field field(Class<?> owner, String name) {
        try {
            Field field = owner.getDeclaredField(name);
            field.setAccessible(true);
            return field;
        } catch (NoSuchFieldException e) {
            throw new IllegalStateException(e);
        }
    }

    private static void set(Field field, Object owner, Object value) {
        try {
            field.set(owner, value);
        } catch (IllegalAccessException e) {
            throw new IllegalStateException(e);
        }
    }

    @SuppressWarnings("unchecked")
    private static <T> T get(Field field, Object owner) {
        try {
            return (T) field.get(owner);
        } catch (IllegalAccessException e) {
            throw new IllegalStateException(e);
        }
    }
}
