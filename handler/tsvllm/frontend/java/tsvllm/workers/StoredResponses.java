package tsvllm.workers;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.util.Collections;
import java.util.Map;
import java.util.regex.Matcher;
import java.util.regex.Pattern;

/** Remembers which worker made each reply of the Responses API, since only that one has it. */
public final class StoredResponses {
    private static final int REMEMBERED = 100_000;
    /**
     * The id is the first field of a whole reply, and of the response in a stream's first event.
     */
    private static final int SEARCHED_BYTES = 1024;
    private static final Pattern ID = Pattern.compile("\"id\": ?\"([^\"]+)\"");
    private static final Map<String, WorkerChannel> MAKERS =
            Collections.synchronizedMap(new RecentMap<>(REMEMBERED));

    private StoredResponses() {}

    static void note(byte[] firstPart, WorkerChannel maker) {
        int length = Math.min(firstPart.length, SEARCHED_BYTES);
        Matcher id = ID.matcher(new String(firstPart, 0, length, UTF_8));
        if (id.find()) {
            MAKERS.put(id.group(1), maker);
        }
    }

    /** Null if no living worker made it. */
    public static WorkerChannel makerOf(String id) {
        WorkerChannel maker = id == null ? null : MAKERS.get(id);
        return maker != null && maker.answers() ? maker : null;
    }
}
