package tsvllm.http;

import com.google.common.net.InetAddresses;
import io.netty.channel.Channel;
import io.netty.handler.codec.http.HttpRequest;
import io.netty.handler.ipfilter.IpFilterRuleType;
import io.netty.handler.ipfilter.IpSubnetFilterRule;
import io.netty.util.NetUtil;
import java.net.InetSocketAddress;
import java.net.SocketAddress;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import org.pytorch.serve.util.ConnectorType;
import tsvllm.protocol.Header;
import tsvllm.torchserve.Jvm;

/** The two ends of a connection, and the client on whose behalf a trusted proxy connects. */
final class Client {
    /** The variable and its default are uvicorn's. */
    private static final List<String> PROXIES =
            Cors.split(System.getenv().getOrDefault("FORWARDED_ALLOW_IPS", "127.0.0.1,::1"));
    private static final boolean TRUSTS_ALL = PROXIES.equals(List.of("*"));
    private static final List<IpSubnetFilterRule> NETWORKS = networks();

    final Channel channel;
    final ConnectorType port;
    final boolean tls;

    Client(Channel channel, ConnectorType port, boolean tls) {
        this.channel = channel;
        this.port = port;
        this.tls = tls;
    }

    boolean cameToLoopbackListener() {
        InetSocketAddress bound = inet(channel.parent().localAddress());
        return bound != null && bound.getAddress().isLoopbackAddress();
    }

    void writeHeaders(HttpRequest request, Map<String, String> headers) {
        // A null, as on a Unix socket, leaves the header out.
        headers.compute(Header.CLIENT, (name, old) -> address(request));
        headers.compute(Header.SERVER, (name, old) -> text(inet(channel.localAddress())));
        headers.put(Header.SCHEME, scheme(request));
    }

    String scheme(HttpRequest request) {
        String forwarded = forwarded(request, "x-forwarded-proto");
        return forwarded.equals("https") || tls && !forwarded.equals("http") ? "https" : "http";
    }

    /** "ADDRESS PORT", or null if it is not known. Each proxy adds to the end of the header. */
    String address(HttpRequest request) {
        InetSocketAddress client = null;
        String[] hops = forwarded(request, "x-forwarded-for").split(",", -1);
        for (int hop = hops.length - 1; hop >= 0 && !hops[hop].isEmpty(); hop--) {
            client = parse(hops[hop]);
            if (!isTrusted(client)) {
                break;
            }
        }
        return text(client != null ? client : inet(channel.remoteAddress()));
    }

    String nameInLog(HttpRequest request) {
        String address = address(request);
        return address == null ? "-" : address.split(" ")[0];
    }

    /** The header's value, or empty unless a trusted proxy has sent it. */
    private String forwarded(HttpRequest request, String name) {
        boolean counts =
                request.headers().contains(name) && isTrusted(inet(channel.remoteAddress()));
        return counts ? String.join(",", request.headers().getAll(name)) : "";
    }

    private static boolean isTrusted(InetSocketAddress peer) {
        return TRUSTS_ALL || peer != null && NETWORKS.stream().anyMatch(each -> each.matches(peer));
    }

    /** Null unless the text is an IP address. A port after it is dropped, as uvicorn drops it. */
    private static InetSocketAddress parse(String text) {
        String bare = text.trim().replaceAll("^\\[(.*)](?::\\d+)?$|^([^:]*):\\d+$", "$1$2");
        boolean isAddress = !bare.contains("%") && InetAddresses.isInetAddress(bare);
        return isAddress ? new InetSocketAddress(InetAddresses.forString(bare), 0) : null;
    }

    private static List<IpSubnetFilterRule> networks() {
        List<IpSubnetFilterRule> networks = new ArrayList<>();
        for (String network : TRUSTS_ALL ? List.<String>of() : PROXIES) {
            String[] parts = network.split("/", 2);
            try {
                int whole = parts[0].contains(":") ? 128 : 32;
                int bits = parts.length > 1 ? Integer.parseInt(parts[1]) : whole;
                networks.add(new IpSubnetFilterRule(
                        InetAddresses.forString(parts[0]), bits, IpFilterRuleType.ACCEPT));
            } catch (IllegalArgumentException e) {
                Jvm.LOG.warn("FORWARDED_ALLOW_IPS: {} is not a network", network);
            }
        }
        return networks;
    }

    private static InetSocketAddress inet(SocketAddress end) {
        return end instanceof InetSocketAddress ? (InetSocketAddress) end : null;
    }

    private static String text(InetSocketAddress end) {
        return end == null ? null : NetUtil.toAddressString(end.getAddress()) + " " + end.getPort();
    }
}
