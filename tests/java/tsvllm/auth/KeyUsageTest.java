package tsvllm.auth;

import static org.junit.Assert.assertEquals;

import com.google.gson.JsonArray;
import com.google.gson.JsonParser;
import org.junit.Test;

public class KeyUsageTest {
    private static JsonArray report() {
        return JsonParser.parseString(KeyUsage.takeNew().rows.toString()).getAsJsonArray();
    }

    private static void flood() {
        for (int number = 0; number < 5000; number++) {
            KeyUsage.addRow("", 401, number);
        }
    }

    @Test
    public void aFloodHoldsBackOnlyItsOwnRowsAndSendsItsLatestWhenItEnds() {
        KeyUsage.addRow("ann", 500, "\"failed\"");
        flood();
        assertEquals("[\"failed\"]", report().toString());
        flood();
        KeyUsage.addRow("", 200, "\"served\"");
        assertEquals("[\"served\"]", report().toString());
        JsonArray latest = report();
        assertEquals(1000, latest.size());
        assertEquals(4999, latest.get(999).getAsInt());
        assertEquals(0, report().size());
    }

    @Test
    public void theControllerGetsAFloodsRowsWhenItCalls() {
        flood();
        KeyUsage.releaseFailures(true);
        assertEquals(1000, report().size());
    }
}
