package tsvllm.protocol;

import com.google.gson.FieldNamingPolicy;
import com.google.gson.Gson;
import com.google.gson.GsonBuilder;
import com.google.gson.JsonObject;

/** What a worker says in the message of its load reply, or of a frame with no predictions. */
public abstract class Message {
    public static final Gson JSON =
            new GsonBuilder()
                    .setFieldNamingPolicy(FieldNamingPolicy.LOWER_CASE_WITH_UNDERSCORES)
                    .create();
    private static final String MARK = "tsvllm ";

    /** Null if the text is not a message of ours. */
    public static Message parse(String text) {
        if (!text.startsWith(MARK)) {
            return null;
        }
        JsonObject json = JSON.fromJson(text.substring(MARK.length()), JsonObject.class);
        switch (json.get("type").getAsString()) {
            case "usage":
                return JSON.fromJson(json, Usage.class);
            case "status":
                return JSON.fromJson(json, Status.class);
            default:
                return null;
        }
    }
}
