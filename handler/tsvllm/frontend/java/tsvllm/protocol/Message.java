package tsvllm.protocol;

import com.google.gson.FieldNamingPolicy;
import com.google.gson.Gson;
import com.google.gson.GsonBuilder;
import com.google.gson.JsonDeserializer;
import java.util.Map;
import java.util.regex.Pattern;

/** What a worker says beside its replies. `protocol.py` explains each kind and field. */
public class Message {
    private static final JsonDeserializer<Pattern> PATTERNS =
            (json, type, context) -> Pattern.compile(json.getAsString());
    public static final Gson JSON =
            new GsonBuilder()
                    .setFieldNamingPolicy(FieldNamingPolicy.LOWER_CASE_WITH_UNDERSCORES)
                    .registerTypeAdapter(Pattern.class, PATTERNS)
                    .create();
    private static final String MARK = "tsvllm ";
    private static final Map<String, Class<? extends Message>> KINDS =
            Map.of("status", Status.class, "usage", Usage.class, "fatal", Fatal.class);

    /** The plugin reads only the fields that routing needs, and passes on the whole text. */
    public transient String json;

    public static final class Status extends Message {
        public String state = "";
        public int order;
        public int ranks;
        public int waiting;
    }

    /** Tokens since the last such message. */
    public static final class Usage extends Message {
        public Map<String, long[]> tokens = Map.of();
        public Map<Long, Long> reservations = Map.of();
    }

    public static final class Fatal extends Message {
        public String job;
    }

    /** Null if the text is not a message of ours. */
    public static Message parse(String text) {
        if (!text.startsWith(MARK)) {
            return null;
        }
        String json = text.substring(MARK.length());
        Message message = JSON.fromJson(json, KINDS.get(json.split("\"", 5)[3])); // `type` is first
        message.json = json;
        return message;
    }
}
