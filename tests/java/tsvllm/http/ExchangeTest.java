package tsvllm.http;

import static java.nio.charset.StandardCharsets.UTF_8;
import static org.junit.Assert.assertEquals;
import static org.junit.Assert.assertFalse;
import static org.junit.Assert.assertTrue;

import io.netty.buffer.ByteBuf;
import io.netty.channel.embedded.EmbeddedChannel;
import io.netty.handler.codec.http.DefaultHttpRequest;
import io.netty.handler.codec.http.HttpMethod;
import io.netty.handler.codec.http.HttpRequest;
import io.netty.handler.codec.http.HttpResponseEncoder;
import io.netty.handler.codec.http.HttpVersion;
import java.util.Map;
import org.junit.Test;
import org.pytorch.serve.util.ConnectorType;
import org.pytorch.serve.util.messages.Predictions;

public class ExchangeTest {
    private final EmbeddedChannel channel = new EmbeddedChannel(new HttpResponseEncoder());

    private Exchange post(String path) {
        HttpRequest request = new DefaultHttpRequest(HttpVersion.HTTP_1_0, HttpMethod.POST, path);
        Exchange exchange = new Exchange(
                new Client(channel, ConnectorType.INFERENCE_CONNECTOR, false), request, () -> {});
        exchange.hasWholeRequest = true;
        return exchange;
    }

    private static Predictions part(int status, String type, String body) {
        Predictions part = new Predictions();
        part.setStatusCode(status);
        part.setContentType(type);
        part.setHeaders(Map.of());
        part.setResp(body.getBytes(UTF_8));
        return part;
    }

    private String sent() {
        StringBuilder text = new StringBuilder();
        channel.outboundMessages().forEach(bytes -> text.append(((ByteBuf) bytes).toString(UTF_8)));
        return text.toString();
    }

    @Test
    public void aStreamFollowsItsComments() {
        Exchange exchange = post("/v1/completions");
        exchange.sendComment();
        assertFalse(exchange.hasBegun());
        exchange.receive(part(200, "text/event-stream", "data: 1\n\n"), false);
        assertTrue(exchange.hasBegun());
        exchange.receive(part(200, "", "data: 2\n\n"), true);
        assertTrue(sent(), sent().endsWith("\r\n\r\n: waiting\ndata: 1\n\ndata: 2\n\n"));
    }

    @Test
    public void anErrorAfterCommentsBecomesOneEvent() {
        Exchange exchange = post("/v1/messages");
        exchange.sendComment();
        exchange.receive(part(400, "application/json", "{\"error\":\n"), false);
        exchange.receive(part(200, "", "1}"), true);
        assertEquals("HTTP/1.1 200", sent().substring(0, 12));
        assertTrue(sent(), sent().endsWith(": waiting\nevent: error\ndata: {\"error\": 1}\n\n"));
    }

    @Test
    public void aRefusalCarriesItsHeaders() {
        post("/v1/completions").fail(new Refusal(500, "test", "No.").with("x-should-retry", false));
        assertTrue(sent(), sent().contains("\r\nx-should-retry: false\r\n"));
    }
}
