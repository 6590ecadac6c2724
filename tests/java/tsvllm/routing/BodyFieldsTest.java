package tsvllm.routing;

import static java.nio.charset.StandardCharsets.UTF_8;
import static org.junit.Assert.assertEquals;
import static org.junit.Assert.assertNotEquals;

import java.util.List;
import java.util.Random;
import org.junit.Test;

public class BodyFieldsTest {
    private static BodyFields read(String json) {
        return new BodyFields(json.replace('\'', '"').getBytes(UTF_8), false);
    }

    @Test
    public void onlyFieldsAtTheTopCount() {
        BodyFields fields = read("{'tools': [{'model': 'no', 'stream': false}], 'stream': true,"
                + " 'previous_response_id': 'resp_1', 'model': 'm', 'x': {'model': 'no'}}");
        assertEquals(List.of("m", "resp_1", true),
                List.of(fields.model, fields.previousResponseId, fields.stream));
    }

    @Test
    public void everyTurnOfAConversationHasTheSameKey() {
        String opening = "{'messages': [{'role': 'user', 'content': 'a'}";
        long first = read(opening + "]}").conversation();
        assertEquals(
                first, read(opening + ", {'role': 'assistant', 'content': 'b'}]}").conversation());
        assertNotEquals(first, read(opening.replace("'a'", "'c'") + "]}").conversation());
    }

    @Test
    public void aDamagedBodyIsLeftToTheWorker() {
        String whole = "{'model': 'm', 'stream': true, 'messages': [{'role': 'user', 'n': [1.5]}]}";
        Random random = new Random(0);
        for (int round = 0; round < 5000; round++) {
            StringBuilder body = new StringBuilder(whole);
            int at = 14 + random.nextInt(whole.length() - 14);
            body.replace(at, at + random.nextInt(3),
                    random.nextBoolean() ? "\\u" : "" + (char) random.nextInt(128));
            assertEquals(body.toString(), "m", read(body.toString()).model);
        }
    }
}
