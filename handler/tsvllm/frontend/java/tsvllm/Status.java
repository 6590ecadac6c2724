package tsvllm;

import com.google.gson.FieldNamingPolicy;
import com.google.gson.Gson;
import com.google.gson.GsonBuilder;
import java.util.List;

/** What a worker says of itself, in the message of its load reply and of later empty replies. */
final class Status {
    private static final String MARK = "tsvllm ";
    static final Gson JSON =
            new GsonBuilder()
                    .setFieldNamingPolicy(FieldNamingPolicy.LOWER_CASE_WITH_UNDERSCORES)
                    .create();

    /** loading, ready, rebuilding, failed or gave_up. */
    String state = "loading";

    String cause = "";
    /** The path of the YAML key at fault, if one is. */
    List<String> key = List.of();

    List<String> names = List.of();
    List<String> routes = List.of();
    int ranks = 1;
    int maxInFlight = Integer.MAX_VALUE;
    int retries = 5;
    double drainTimeoutS = 30;
    boolean accessLog;

    /** Null if another handler sent the message. */
    static Status parse(String message) {
        return message.startsWith(MARK)
                ? JSON.fromJson(message.substring(MARK.length()), Status.class)
                : null;
    }
}
