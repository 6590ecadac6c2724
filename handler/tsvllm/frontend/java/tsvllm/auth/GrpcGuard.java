package tsvllm.auth;

import io.grpc.Metadata;
import io.grpc.ServerCall;
import io.grpc.Status;
import org.pytorch.serve.util.ConnectorType;
import org.pytorch.serve.util.TokenAuthorization.TokenType;
import tsvllm.http.HttpMetrics;
import tsvllm.workers.Refusals;
import tsvllm.workers.Registry;

/** The checks of the HTTP ports, for gRPC. */
public final class GrpcGuard {
    private GrpcGuard() {}

    /** Ends the call and returns a listener that ignores it, or returns null to let it in. */
    public static <Q> ServerCall.Listener<Q> refuse(
            ServerCall<Q, ?> call, Metadata headers, ConnectorType port) {
        boolean management = port == ConnectorType.MANAGEMENT_CONNECTOR;
        String method = call.getMethodDescriptor().getFullMethodName();
        TokenType type = management ? TokenType.MANAGEMENT : TokenType.INFERENCE;
        Status status;
        if (!Keys.admit(header(headers, "authorization"), header(headers, "x-api-key"), type)) {
            HttpMetrics.refused("key");
            status = Status.UNAUTHENTICATED.withDescription(Keys.ADVICE);
        } else if (ClosedRoutes.CLOSED && method.endsWith("/RegisterModel")) {
            status = Status.PERMISSION_DENIED.withDescription("Register models over HTTP.");
        } else if (Registry.draining && !management) {
            status = Status.UNAVAILABLE.withDescription(Refusals.draining().getMessage());
        } else {
            return null;
        }
        call.close(status, new Metadata());
        return new ServerCall.Listener<Q>() {};
    }

    private static String header(Metadata headers, String name) {
        return headers.get(Metadata.Key.of(name, Metadata.ASCII_STRING_MARSHALLER));
    }
}
