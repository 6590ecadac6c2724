package tsvllm.auth;

import io.grpc.Attributes;
import io.grpc.ServerCall;
import io.netty.channel.ChannelHandlerContext;
import io.netty.util.AttributeKey;
import java.lang.reflect.Field;
import java.util.List;
import org.pytorch.serve.job.GRPCJob;
import org.pytorch.serve.job.Job;

/** Finds who sent a job that came through TorchServe's own queue, which keeps no such record. */
public final class QueuedCallers {
    public static final AttributeKey<Caller> OF_CHANNEL = AttributeKey.valueOf("tsvllm.caller");
    static final Attributes.Key<Caller> OF_GRPC_CALL = Attributes.Key.create("tsvllm.caller");

    private QueuedCallers() {}

    public static Caller of(Job job) {
        Caller caller = job instanceof GRPCJob ? ofGrpc(job) : ofHttp(job);
        return caller != null ? caller : Caller.ANYONE; // a workflow's job has no client
    }

    private static Caller ofHttp(Job job) {
        ChannelHandlerContext client = (ChannelHandlerContext) field(job, "ctx");
        return client == null ? null : client.channel().attr(OF_CHANNEL).get();
    }

    private static Caller ofGrpc(Job job) {
        for (String name : List.of("predictionResponseObserver", "modelInferResponseObserver")) {
            Object observer = field(job, name);
            if (observer != null) {
                return ((ServerCall<?, ?>) field(observer, "call")).getAttributes().get(OF_GRPC_CALL);
            }
        }
        return null;
    }

    private static Object field(Object owner, String name) {
        try {
            Field field = owner.getClass().getDeclaredField(name);
            field.setAccessible(true);
            return field.get(owner);
        } catch (ReflectiveOperationException e) {
            throw new IllegalStateException(e);
        }
    }
}
