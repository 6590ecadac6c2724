package tsvllm.http;

import static org.junit.Assert.assertEquals;

import io.netty.handler.codec.http.DefaultHttpRequest;
import io.netty.handler.codec.http.HttpMethod;
import io.netty.handler.codec.http.HttpRequest;
import io.netty.handler.codec.http.HttpVersion;
import java.util.List;
import org.junit.Test;

public class WebPageGuardTest {
    private boolean listensOnLoopback = true;

    private String verdict(String uri, String... headers) {
        HttpRequest head = new DefaultHttpRequest(HttpVersion.HTTP_1_1, HttpMethod.GET, uri);
        head.headers().set("host", "127.0.0.1:8080");
        for (String header : headers) {
            head.headers().set(header.split(": ")[0], header.split(": ")[1]);
        }
        try {
            WebPageGuard.checkHost(head, listensOnLoopback);
            WebPageGuard.checkOrigin(head);
            return "served";
        } catch (Refusal refusal) {
            return refusal.reason;
        }
    }

    @Test
    public void onLoopbackOnlyNamesThatNobodyCanRegisterAreServed() {
        for (String host : List.of("localhost", "LOCALHOST.:80", "a.localhost", "10.0.0.7:8080",
                     "[::1]", "[::ffff:127.0.0.1]:80", "tsvllm", "host.docker.internal:8080")) {
            assertEquals(host, "served", verdict("/", "host: " + host));
        }
        for (String host : List.of("a.example", "a.example.:80", "localhost.a.example",
                     "127.0.0.1.a.example", "a.notlocalhost")) {
            assertEquals(host, "host", verdict("/", "host: " + host, "origin: http://" + host));
        }
        listensOnLoopback = false;
        assertEquals("served", verdict("/", "host: tsvllm.default.svc.cluster.local"));
    }

    @Test
    public void ourPageIsKnownBehindAProxyThatRewritesTheHost() {
        String origin = "origin: https://llm.example";
        assertEquals("origin", verdict("/", origin));
        assertEquals("origin", verdict("/", origin, "x-forwarded-host: other.example"));
        assertEquals("origin", verdict("/", origin, "sec-fetch-site: same-site"));
        for (String sign : List.of("x-forwarded-host: llm.example", "x-tsvllm-page: 1",
                     "sec-fetch-site: same-origin")) {
            assertEquals(sign, "served", verdict("/", origin, sign));
        }
    }

    @Test
    public void anotherSiteMayLinkToUsButNotEmbedARequest() {
        String site = "sec-fetch-site: cross-site";
        assertEquals("served", verdict("/metrics", site, "sec-fetch-mode: navigate"));
        assertEquals("origin", verdict("/predictions/m?a=b", site, "sec-fetch-mode: navigate"));
        assertEquals("origin", verdict("/predictions/m", site, "sec-fetch-mode: no-cors"));
        assertEquals("served", verdict("/predictions/m?a=b", "sec-fetch-site: none"));
    }
}
