package tsvllm.protocol;

import com.google.gson.FieldNamingPolicy;
import com.google.gson.Gson;
import com.google.gson.GsonBuilder;
import java.util.Map;

/** What a worker says in the message of its load reply, or of a frame with no predictions. */
public class Message {
    public static final Gson JSON =
            new GsonBuilder()
                    .setFieldNamingPolicy(FieldNamingPolicy.LOWER_CASE_WITH_UNDERSCORES)
                    .create();
    private static final String MARK = "tsvllm ";
    /** The others are for the controller alone. */
    private static final Map<String, Class<? extends Message>> KINDS =
            Map.of("status", Status.class, "usage", Usage.class);

    /** All that the worker said, for the controller. */
    public transient String json;

    /** Null if the text is not a message of ours. */
    public static Message parse(String text) {
        if (!text.startsWith(MARK)) {
            return null;
        }
        String json = text.substring(MARK.length());
        // The type comes first, so a long message that we only pass on is never parsed.
        Class<? extends Message> kind = KINDS.get(json.split("\"", 5)[3]);
        Message message = kind == null ? new Message() : JSON.fromJson(json, kind);
        message.json = json;
        return message;
    }
}
