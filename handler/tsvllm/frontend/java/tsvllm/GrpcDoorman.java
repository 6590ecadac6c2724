package tsvllm;

import io.grpc.Metadata;
import io.grpc.ServerCall;
import io.grpc.Status;
import org.pytorch.serve.util.ConnectorType;
import org.pytorch.serve.util.TokenAuthorization.TokenType;

/** The checks of the HTTP ports, for gRPC. */
public final class GrpcDoorman {
    private GrpcDoorman() {}

    /** Ends the call and returns a deaf listener, or returns null to let it in. */
    public static <Q> ServerCall.Listener<Q> refuse(
            ServerCall<Q, ?> call, Metadata headers, ConnectorType port) {
        boolean management = port == ConnectorType.MANAGEMENT_CONNECTOR;
        String method = call.getMethodDescriptor().getFullMethodName();
        TokenType type = management ? TokenType.MANAGEMENT : TokenType.INFERENCE;
        Status status;
        if (!Keys.admit(header(headers, "authorization"), header(headers, "x-api-key"), type)) {
            Counters.refused("key");
            status = Status.UNAUTHENTICATED.withDescription(Keys.ADVICE);
        } else if (Management.CLOSED && method.endsWith("/RegisterModel")) {
            status = Status.PERMISSION_DENIED.withDescription("Register models over HTTP.");
        } else if (Fleet.draining && !management) {
            status = Status.UNAVAILABLE.withDescription(Refusal.draining().getMessage());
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
