package tsvllm.http;

import static org.junit.Assert.assertEquals;
import static org.junit.Assert.assertTrue;

import io.netty.buffer.Unpooled;
import io.netty.channel.embedded.EmbeddedChannel;
import org.junit.Test;

public class BodyBudgetTest {
    @Test
    public void whatWaitsForAWorkerThatDoesNotReadIsBounded() throws Refusal {
        EmbeddedChannel toWorker = new EmbeddedChannel();
        byte[] body = new byte[1 << 20];
        long heap = Runtime.getRuntime().maxMemory();
        long queued = 0;
        try {
            for (; queued < heap; queued += body.length) {
                BodyBudget.checkBacklog(toWorker);
                toWorker.write(Unpooled.wrappedBuffer(body));
            }
        } catch (Refusal refusal) {
            assertEquals("worker_backlog", refusal.reason);
        }
        assertTrue(queued > body.length && queued < heap / 2);
        toWorker.flush();
        BodyBudget.checkBacklog(toWorker);
    }
}
