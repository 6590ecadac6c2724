package tsvllm.http;

import static org.junit.Assert.assertEquals;

import io.netty.channel.Channel;
import io.netty.channel.embedded.EmbeddedChannel;
import io.netty.handler.codec.http.DefaultHttpRequest;
import io.netty.handler.codec.http.HttpMethod;
import io.netty.handler.codec.http.HttpRequest;
import io.netty.handler.codec.http.HttpVersion;
import java.net.InetSocketAddress;
import java.net.SocketAddress;
import java.util.List;
import org.junit.Test;
import org.pytorch.serve.util.ConnectorType;

public class ClientTest {
    private static String client(String peer, String forwardedFor) {
        Channel channel = new EmbeddedChannel() {
            @Override
            public SocketAddress remoteAddress() {
                return new InetSocketAddress(peer, 99);
            }
        };
        HttpRequest request = new DefaultHttpRequest(HttpVersion.HTTP_1_1, HttpMethod.GET, "/");
        request.headers().set("x-forwarded-for", forwardedFor);
        return new Client(channel, ConnectorType.INFERENCE_CONNECTOR, false).address(request);
    }

    @Test
    public void onlyATrustedProxyNamesTheClient() {
        assertEquals("10.0.0.1 99", client("10.0.0.1", "10.0.0.2"));
        assertEquals("10.0.0.2 0", client("127.0.0.1", "10.0.0.2"));
        assertEquals("fd00::1 0", client("::1", "[fd00::1]:443"));
    }

    @Test
    public void whatAClientWroteItselfIsNotBelieved() {
        assertEquals("10.0.0.2 0", client("127.0.0.1", "10.9.9.9, 10.0.0.2:80, 127.0.0.1"));
        for (String junk : List.of("", ",", "a key=boss", "::1%a key=boss", "example.invalid")) {
            assertEquals("127.0.0.1 99", client("127.0.0.1", junk));
        }
    }
}
