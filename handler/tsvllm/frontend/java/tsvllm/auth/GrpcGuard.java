package tsvllm.auth;

import com.google.protobuf.Descriptors.FieldDescriptor;
import com.google.protobuf.MessageOrBuilder;
import io.grpc.Attributes;
import io.grpc.ForwardingServerCall.SimpleForwardingServerCall;
import io.grpc.ForwardingServerCallListener.SimpleForwardingServerCallListener;
import io.grpc.Metadata;
import io.grpc.ServerCall;
import io.grpc.Status;
import java.util.Map;
import java.util.Set;
import java.util.function.Supplier;
import org.pytorch.serve.util.ConnectorType;
import org.pytorch.serve.util.TokenAuthorization.TokenType;
import tsvllm.http.Refusal;
import tsvllm.protocol.Row;
import tsvllm.torchserve.Counters;
import tsvllm.workers.Registry;
import tsvllm.workers.WorkerChannel;

/** One gRPC call, held to the same checks as a request to the HTTP ports. */
public final class GrpcGuard<Q, R> extends SimpleForwardingServerCall<Q, R> {
    private static final Map<Integer, Status> STATUSES = Map.of(
            401, Status.UNAUTHENTICATED, 403, Status.PERMISSION_DENIED, 503, Status.UNAVAILABLE);
    private static final Set<String> CHANGES =
            Set.of("RegisterModel", "UnregisterModel", "ScaleWorker", "SetDefault");

    private final Metadata headers;
    private final boolean management;
    private final String method;
    private volatile Caller caller;

    private String model = "";
    private boolean refused;

    public GrpcGuard(ServerCall<Q, R> call, Metadata headers, ConnectorType port) {
        super(call);
        this.headers = headers;
        this.management = port == ConnectorType.MANAGEMENT_CONNECTOR;
        this.method = call.getMethodDescriptor().getFullMethodName().replaceFirst(".*/", "");
    }

    /** Checks the call, and each of its messages, before TorchServe's listener gets them. */
    public ServerCall.Listener<Q> start(Supplier<ServerCall.Listener<Q>> torchServe) {
        if (!admits(null)) {
            return new ServerCall.Listener<Q>() {};
        }
        return new SimpleForwardingServerCallListener<Q>(torchServe.get()) {
            @Override
            public void onMessage(Q message) {
                if (!refused && admits((MessageOrBuilder) message)) {
                    super.onMessage(message);
                }
            }

            @Override
            public void onHalfClose() {
                if (!refused) {
                    super.onHalfClose();
                }
            }
        };
    }

    private boolean admits(MessageOrBuilder message) {
        try {
            checkCaller();
            if (message != null) {
                checkMessage(message);
            }
        } catch (Refusal refusal) {
            refused = true;
            String job = WorkerChannel.newJobId();
            new Row(job, job).end(caller, "gRPC " + method, refusal.status, refusal.getMessage());
            Counters.add("refusals", refusal.reason);
            close(STATUSES.get(refusal.status).withDescription(refusal.getMessage()),
                    new Metadata());
        }
        return !refused;
    }

    private void checkCaller() throws Refusal {
        TokenType type = management ? TokenType.MANAGEMENT : TokenType.INFERENCE;
        caller = Keys.identify(header("authorization"), header("x-api-key"), type);
        Access.require(caller, management ? Role.ADMIN : Role.USER);
        if (ClosedRoutes.CLOSED && method.equals("RegisterModel")) {
            throw new Refusal(403, "closed", "Register models over HTTP.");
        }
        if (Registry.table.draining && !management) {
            throw Refusal.draining();
        }
    }

    private void checkMessage(MessageOrBuilder message) throws Refusal {
        FieldDescriptor field = message.getDescriptorForType().findFieldByName("model_name");
        if (field == null) {
            return;
        }
        model = (String) message.getField(field);
        if (!management) {
            Access.checkModel(caller, Registry.namesOf(model));
            Registry.startWorkersOf(model);
        }
    }

    @Override
    public void close(Status status, Metadata trailers) {
        if (CHANGES.contains(method) && !refused) {
            caller.logChange("gRPC " + method + " " + model + " status=" + status.getCode());
        }
        super.close(status, trailers);
    }

    @Override
    public Attributes getAttributes() {
        return super.getAttributes().toBuilder().set(Caller.OF_GRPC_CALL, caller).build();
    }

    private String header(String name) {
        return headers.get(Metadata.Key.of(name, Metadata.ASCII_STRING_MARSHALLER));
    }
}
