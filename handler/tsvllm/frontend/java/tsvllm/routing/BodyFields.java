package tsvllm.routing;

import static java.nio.charset.StandardCharsets.ISO_8859_1;
import static java.nio.charset.StandardCharsets.UTF_8;

import com.google.gson.stream.JsonReader;
import com.google.gson.stream.JsonToken;
import java.io.ByteArrayInputStream;
import java.io.IOException;
import java.io.InputStreamReader;
import java.util.regex.Matcher;
import java.util.regex.Pattern;
import tsvllm.workers.Balancer;

/** Reads from a body what routing needs. A broken body is for the worker to complain of. */
final class BodyFields {
    private static final int MAX_DEPTH = 256;
    private static final Pattern MODEL_FIELD =
            Pattern.compile("; name=\"?model\"?\r\n(?:[^\r\n]{1,200}\r\n){0,4}\r\n([^\r\n]*)\r\n");

    static final BodyFields NOTHING = new BodyFields(new byte[0], true);

    // Each is null if the body has none.
    String model;
    String previousResponseId;

    boolean stream;

    private String cacheKey;
    private long opening = Balancer.NO_CONVERSATION;
    private boolean sawUser;

    BodyFields(byte[] body, boolean multipart) {
        if (multipart) {
            Matcher field = MODEL_FIELD.matcher(new String(body, ISO_8859_1));
            model = field.find() ? new String(field.group(1).getBytes(ISO_8859_1), UTF_8) : null;
            return;
        }
        try {
            read(new JsonReader(new InputStreamReader(new ByteArrayInputStream(body), UTF_8)));
        } catch (IOException | IllegalStateException | NumberFormatException e) {
            opening = Balancer.NO_CONVERSATION;
        }
    }

    long conversation() {
        if (cacheKey != null) {
            return mix(1, cacheKey);
        }
        return sawUser ? opening : Balancer.NO_CONVERSATION;
    }

    private void read(JsonReader json) throws IOException {
        json.beginObject();
        while (json.hasNext()) {
            String name = json.nextName();
            boolean text = json.peek() == JsonToken.STRING;
            boolean list = json.peek() == JsonToken.BEGIN_ARRAY;
            if (text && name.equals("model")) {
                model = json.nextString();
            } else if (text && name.equals("previous_response_id")) {
                previousResponseId = json.nextString();

            } else if (name.equals("stream") && json.peek() == JsonToken.BOOLEAN) {
                stream = json.nextBoolean();
            } else if (text && name.equals("prompt_cache_key")) {
                cacheKey = json.nextString();
            } else if (list && (name.equals("messages") || name.equals("input"))) {
                // Up to the first user message, every turn of a conversation is the same.
                json.beginArray();
                while (json.hasNext()) {
                    walk(json, !sawUser);
                }
                json.endArray();
            } else {
                walk(json, false);
            }
        }
    }

    /** Passes one value. Gson's own skip would follow any nesting until memory ran out. */
    private void walk(JsonReader json, boolean hash) throws IOException {
        int depth = 0;
        String name = "";
        do {
            JsonToken token = json.peek();
            if (token == JsonToken.BEGIN_ARRAY) {
                json.beginArray();
                depth++;
            } else if (token == JsonToken.BEGIN_OBJECT) {
                json.beginObject();
                depth++;
            } else if (token == JsonToken.END_ARRAY) {
                json.endArray();
                depth--;
            } else if (token == JsonToken.END_OBJECT) {
                json.endObject();
                depth--;
            } else if (token == JsonToken.NAME) {
                name = json.nextName();
            } else if (token == JsonToken.STRING && hash) {
                String value = json.nextString();
                opening = mix(opening, value);
                sawUser |= name.equals("role") && value.equals("user");
            } else {
                json.skipValue();
            }
            if (depth > MAX_DEPTH) {
                throw new IOException("nested too deeply");
            }
        } while (depth > 0);
    }

    private static long mix(long hash, String text) {
        return (hash ^ text.hashCode()) * 0x100000001b3L + 1; // FNV's prime
    }
}
