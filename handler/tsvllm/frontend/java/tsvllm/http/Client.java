package tsvllm.http;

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
import java.util.regex.Matcher;
import java.util.regex.Pattern;
import org.pytorch.serve.util.ConnectorType;
import tsvllm.protocol.Header;
import tsvllm.torchserve.Jvm;

/** The two ends of a connection, and the client for whom a trusted proxy speaks. */
final class Client {
    private static final Pattern ADDRESS_AND_PORT =
            Pattern.compile("\\[(.*)](?::\\d+)?|([^:]*):\\d+");
    /** The variable and its default are uvicorn's. */
    private static final List<String> PROXIES = List.of(System.getenv()
                    .getOrDefault("FORWARDED_ALLOW_IPS", "127.0.0.1,::1")
                    .trim()
                    .split("\\s*,\\s*"));
    private static final boolean TRUSTS_ALL = PROXIES.equals(List.of("*"));
    private static final List<IpSubnetFilterRule> NETWORKS = networks(PROXIES);

    final Channel channel;
    final ConnectorType port;
    final boolean tls;
    /** "ADDRESS PORT", or null on a Unix socket. */
    private final String remote;
    private final String local;
    private final boolean isProxy;

    Client(Channel channel, ConnectorType port, boolean tls) {
        this.channel = channel;
        this.port = port;
        this.tls = tls;
        this.remote = text(channel.remoteAddress());
        this.local = text(channel.localAddress());
        this.isProxy = TRUSTS_ALL || remote != null && isTrusted(remote.split(" ")[0]);
    }

    boolean listensOnLoopback() {
        SocketAddress bound = channel.parent().localAddress();
        return bound instanceof InetSocketAddress
                && ((InetSocketAddress) bound).getAddress().isLoopbackAddress();
    }

    void writeHeaders(HttpRequest request, Map<String, String> headers) {
        String client = address(request);
        if (client != null) {
            headers.put(Header.CLIENT, client);
        }
        if (local != null) {
            headers.put(Header.SERVER, local);
        }
        String forwarded = isProxy ? request.headers().get("x-forwarded-proto", "") : "";
        boolean secure = forwarded.equals("https") || tls && !forwarded.equals("http");
        headers.put(Header.SCHEME, secure ? "https" : "http");
    }

    /** "ADDRESS PORT", or null if it is not known. Each proxy adds to the end of the header. */
    String address(HttpRequest request) {
        if (!isProxy || !request.headers().contains("x-forwarded-for")) {
            return remote;
        }
        String[] hops =
                String.join(",", request.headers().getAll("x-forwarded-for")).split(",", -1);
        int last = hops.length - 1;
        while (last > 0 && (TRUSTS_ALL || isTrusted(withoutPort(hops[last])))) {
            last--;
        }
        String address = withoutPort(hops[last]);
        return isAddress(address) ? address + " 0" : remote;
    }

    private static String withoutPort(String hop) {
        Matcher parts = ADDRESS_AND_PORT.matcher(hop.trim());
        return parts.matches() ? parts.group(parts.group(1) != null ? 1 : 2) : hop.trim();
    }

    private static boolean isAddress(String text) {
        return NetUtil.isValidIpV4Address(text)
                || text.matches("[\\p{XDigit}:.]+") && NetUtil.isValidIpV6Address(text);
    }

    private static boolean isTrusted(String address) {
        return isAddress(address)
                && NETWORKS.stream().anyMatch(
                        each -> each.matches(new InetSocketAddress(address, 0)));
    }

    private static List<IpSubnetFilterRule> networks(List<String> listed) {
        List<IpSubnetFilterRule> networks = new ArrayList<>();
        for (String network : listed) {
            String[] parts = network.split("/");
            try {
                if (isAddress(parts[0])) {
                    int whole = parts[0].contains(":") ? 128 : 32;
                    int bits = parts.length > 1 ? Integer.parseInt(parts[1]) : whole;
                    networks.add(new IpSubnetFilterRule(parts[0], bits, IpFilterRuleType.ACCEPT));
                }
            } catch (IllegalArgumentException e) {
                Jvm.LOG.warn("FORWARDED_ALLOW_IPS: {} is not a network", network);
            }
        }
        return networks;
    }

    private static String text(SocketAddress end) {
        if (!(end instanceof InetSocketAddress)) {
            return null;
        }
        InetSocketAddress inet = (InetSocketAddress) end;
        return NetUtil.toAddressString(inet.getAddress()) + " " + inet.getPort();
    }
}
