package tsvllm.auth;

import java.util.Map;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.atomic.AtomicLong;
import org.pytorch.serve.util.messages.RequestInput;
import tsvllm.http.Refusal;
import tsvllm.protocol.Header;
import tsvllm.torchserve.Counters;
import tsvllm.workers.Sender;

/** One request's claim on the limits of its key. Its sender's executor runs `ask` and `release`. */
public final class Admission {
    /** The output that is reserved until the worker has read the request's own `max_tokens`. */
    private static final int USUAL_OUTPUT_TOKENS = 512;
    /** Time enough to learn whether a client that has closed its side of a connection has left. */
    private static final long HANG_UP_MS = 1000;
    private static final AtomicLong NUMBERS = new AtomicLong();
    private static final Map<Long, Admission> RESERVING = new ConcurrentHashMap<>();

    final Sender sender;
    /** The tokens that it is expected to use, beyond those that the key has been charged. */
    long reserved;

    private final long number = NUMBERS.incrementAndGet();
    private final long arrivedAt = System.nanoTime();
    private final Map<String, String> headers;
    private final Runnable askAgain;
    /** Null if no limit can apply to the request. */
    private final Allowance allowance;
    private boolean isSettled;

    /** `askAgain` runs on the sender's executor whenever `ask` may have another answer. */
    public Admission(Caller caller, RequestInput input, Sender sender, Runnable askAgain) {
        this.sender = sender;
        this.headers = input.getHeaders();
        this.askAgain = askAgain;
        long bytes = headers.getOrDefault(Header.QUERY, "").length()
                + input.getParameters().stream().mapToLong(each -> each.getValue().length).sum();
        // A key that is over its limits can still list the models, or cancel a Response.
        allowance = caller.isFromFile() && bytes > 0 ? Allowance.of(caller.name) : null;
        isSettled = allowance == null;
        reserved = bytes + USUAL_OUTPUT_TOKENS; // a token of text takes at least one byte
        countAsOpen(1);
    }

    private void countAsOpen(int change) {
        String counter = headers.containsKey(Header.BATCH) ? "open_batch" : "open_interactive";
        Counters.add(counter, headers.getOrDefault(Header.KEY, ""), change);
    }

    /** Whether the request may go on now. Once this is true, it stays true. */
    public boolean ask() throws Refusal {
        if (isSettled) {
            return true;
        }
        if (headers.containsKey(Header.BATCH)) {
            allowance.checkBudget(); // the other limits are kept for the key's interactive use
        } else if (allowance.admit(this)) {
            long left = allowance.tokensLeft();
            if (left != Long.MAX_VALUE) {
                RESERVING.put(number, this);
                headers.put(Header.RESERVATION, String.valueOf(number));
                headers.put(Header.TOKENS_LEFT, String.valueOf(left));
            }
        } else {
            return false;
        }
        isSettled = true;
        return true;
    }

    /** For a request that has ended, however it did. */
    public void release() {
        countAsOpen(-1);
        isSettled = true;
        if (allowance != null) {
            RESERVING.remove(number);
            allowance.release(this);
        }
    }

    /** Resizes a reservation to the tokens that the worker says the request still needs. */
    static void resize(long number, long tokens) {
        Admission admission = RESERVING.get(number);
        if (admission != null) {
            admission.allowance.resize(admission, tokens);
        }
    }

    void wake() {
        sender.executor().execute(() -> {
            if (!isSettled) {
                askAgain.run();
            }
        });
    }

    /** Whether it may still wait for a slot that a client who seems to have left is holding. */
    boolean waitsForHangUp() {
        long leftMs = HANG_UP_MS - TimeUnit.NANOSECONDS.toMillis(System.nanoTime() - arrivedAt);
        if (leftMs > 0) {
            CompletableFuture.delayedExecutor(leftMs, TimeUnit.MILLISECONDS).execute(this::wake);
        }
        return leftMs > 0;
    }
}
