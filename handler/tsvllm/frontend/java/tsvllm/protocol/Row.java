package tsvllm.protocol;

import com.google.common.base.Ascii;
import java.util.regex.Pattern;
import tsvllm.auth.Caller;
import tsvllm.auth.KeyUsage;

/** A request that the plugin, and no worker, may end. `protocol.py` explains each field. */
public final class Row {
    /** Probes, scrapes, the page and the commands ask all day, and would bury the other rows. */
    private static final Pattern POLLED = Pattern.compile(
            "/(ui|tsvllm)(/.*)?|/(favicon.ico|ping|load)?|.*/(health|live|ready|metrics)/?");

    public final String job;
    public final String id;
    public String model;
    /** Once this is set, `end` does nothing. */
    public transient boolean isClosed;
    private final double time = System.currentTimeMillis() / 1000.0;
    private final boolean isFinal = true;
    private String key;
    private String route;
    private int status;
    private String error;
    private long totalMs;

    public Row(String job, String id) {
        this.job = job;
        this.id = id;
    }

    /** The error is a message, or the body of an error reply. It must not quote the request. */
    public void end(Caller caller, String path, int code, String problem) {
        if (!isClosed && !POLLED.matcher(path).matches()) {
            key = caller.name == null ? "" : caller.name;
            model = model == null ? "" : Ascii.truncate(model, 200, "...");
            route = Ascii.truncate(path, 200, "...");
            status = code;
            error = code < 400 ? null : Ascii.truncate(problem, 1000, "...");
            totalMs = System.currentTimeMillis() - Math.round(time * 1000);
            KeyUsage.addRow(key, status, this);
        }
        isClosed = true;
    }

    @Override
    public String toString() {
        return Message.JSON.toJson(this);
    }
}
