package tsvllm.workers;

import static java.nio.charset.StandardCharsets.UTF_8;

import com.google.common.cache.Cache;
import com.google.common.cache.CacheBuilder;
import java.util.regex.Matcher;
import java.util.regex.Pattern;

/** Remembers which worker made each reply of the Responses API, since only that one has it. */
public final class StoredResponses {
    /** The id is the first field of a whole reply, and of the response in a stream's event. */
    private static final int SEARCHED_BYTES = 1024;
    private static final Pattern ID = Pattern.compile("\"id\": ?\"([^\"]+)\"");
    private static final Cache<String, WorkerChannel> MAKERS =
            CacheBuilder.newBuilder().maximumSize(100_000).concurrencyLevel(1).build();

    static void note(byte[] firstPart, WorkerChannel maker) {
        int length = Math.min(firstPart.length, SEARCHED_BYTES);
        Matcher id = ID.matcher(new String(firstPart, 0, length, UTF_8));
        if (id.find()) {
            MAKERS.put(id.group(1), maker);
        }
    }

    /** Null if no living worker made it. */
    public static WorkerChannel makerOf(String id) {
        WorkerChannel maker = id == null ? null : MAKERS.getIfPresent(id);
        return maker != null && maker.isUp() ? maker : null;
    }
}
