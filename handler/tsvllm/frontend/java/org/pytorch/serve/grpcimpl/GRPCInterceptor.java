package org.pytorch.serve.grpcimpl;

import io.grpc.Metadata;
import io.grpc.ServerCall;
import io.grpc.ServerCallHandler;
import io.grpc.ServerInterceptor;
import org.pytorch.serve.util.ConnectorType;
import tsvllm.auth.GrpcGuard;
import tsvllm.torchserve.ClassReplacer;

/** Takes the name of TorchServe's class, so that our checks come before its own. */
public class GRPCInterceptor implements ServerInterceptor {
    private final ServerInterceptor original;
    private final ConnectorType port;

    public GRPCInterceptor(ConnectorType port) {
        this.original = (ServerInterceptor) ClassReplacer.newOriginal(GRPCInterceptor.class, port);
        this.port = port;
    }

    @Override
    public <Q, R> ServerCall.Listener<Q> interceptCall(
            ServerCall<Q, R> call, Metadata headers, ServerCallHandler<Q, R> next) {
        GrpcGuard<Q, R> guarded = new GrpcGuard<>(call, headers, port);
        return guarded.start(() -> original.interceptCall(guarded, headers, next));
    }
}
