package tsvllm.http;

import static java.util.concurrent.TimeUnit.SECONDS;

import com.sun.management.UnixOperatingSystemMXBean;
import io.netty.bootstrap.ServerBootstrap;
import io.netty.channel.AdaptiveRecvByteBufAllocator;
import io.netty.channel.Channel;
import io.netty.channel.ChannelHandler;
import io.netty.channel.ChannelHandlerContext;
import io.netty.channel.ChannelInboundHandler;
import io.netty.channel.ChannelInboundHandlerAdapter;
import io.netty.channel.ChannelInitializer;
import io.netty.channel.ChannelOption;
import io.netty.channel.ChannelPipeline;
import io.netty.channel.RecvByteBufAllocator;
import io.netty.channel.embedded.EmbeddedChannel;
import io.netty.channel.epoll.EpollServerSocketChannel;
import io.netty.channel.group.ChannelGroup;
import io.netty.channel.group.DefaultChannelGroup;
import io.netty.handler.ssl.SslContext;
import io.netty.util.concurrent.DefaultEventExecutorGroup;
import io.netty.util.concurrent.EventExecutorGroup;
import java.lang.management.ManagementFactory;
import org.pytorch.serve.http.ExtendedSSLHandler;
import org.pytorch.serve.util.ConfigManager;
import org.pytorch.serve.util.Connector;
import org.pytorch.serve.util.ConnectorType;
import tsvllm.torchserve.Counters;
import tsvllm.torchserve.Jvm;

/** Sets up each connection of one port, and limits their number. */
public class Pipeline extends ChannelInitializer<Channel> {
    /** For work that would stall every stream if it ran on the network thread. */
    public static final EventExecutorGroup SLOW_WORK =
            new DefaultEventExecutorGroup(2, Jvm.threads("tsvllm-work"));
    /** TorchServe blocks while it registers a model, so its management calls get threads too. */
    private static final EventExecutorGroup MANAGEMENT =
            new DefaultEventExecutorGroup(16, Jvm.threads("tsvllm-admin"));
    private static final RecvByteBufAllocator READ_SIZES = new AdaptiveRecvByteBufAllocator();

    private static final int BACKLOG = 1024;
    private static final int MANAGEMENT_CONNECTIONS = 256;
    /** This many connections over the limit may each send one request, so that probes get in. */
    private static final int EXCESS_CONNECTIONS = 256;
    private static final int EXCESS_OPEN_S = 2;

    private final ConnectorType port;
    private final long maxConnections;
    /** A group forgets a connection when it closes. */
    private final ChannelGroup open = new DefaultChannelGroup(SLOW_WORK.next());
    private final ChannelGroup excess = new DefaultChannelGroup(SLOW_WORK.next());
    /** Null unless `tsvllm serve` was given a certificate. */
    private final Tls tls;
    /** Null unless TorchServe's own settings turn TLS on. */
    private final SslContext stockTls;
    private final ChannelInboundHandler stockRoutes;

    /** `stock` is TorchServe's initializer. Only the last of its handlers is used. */
    public Pipeline(ConnectorType port, SslContext stockTls, ChannelHandler stock) {
        boolean inference = port == ConnectorType.INFERENCE_CONNECTOR || port == ConnectorType.ALL;
        this.port = port;
        this.maxConnections = inference ? inferenceConnections() : MANAGEMENT_CONNECTIONS;
        this.tls = inference ? Tls.fromSettings() : null;
        this.stockTls = stockTls;
        this.stockRoutes = (ChannelInboundHandler) new EmbeddedChannel(stock).pipeline().last();
    }

    protected void start() {
        // One timer for all, since a timer for each connection would cost each short one CPU.
        SLOW_WORK.scheduleWithFixedDelay(this::tick, 1, 1, SECONDS);
        // TorchServe's settings cannot spell an IPv6 address, so we open such a port ourselves.
        String host = Jvm.setting("tsvllm_ipv6_host", "");
        if (port == ConnectorType.INFERENCE_CONNECTOR && !host.isEmpty()) {
            new ServerBootstrap()
                    .group(Connector.newEventLoopGroup(
                            ConfigManager.getInstance().getNettyThreads()))
                    .channel(EpollServerSocketChannel.class)
                    .option(ChannelOption.SO_BACKLOG, BACKLOG)
                    .childOption(ChannelOption.SO_KEEPALIVE, true)
                    .childHandler(this)
                    .bind(host, Integer.parseInt(Jvm.setting("tsvllm_ipv6_port", "")))
                    .syncUninterruptibly();
        }
    }

    /** Leaves a quarter of the file descriptors for the other ports, the workers and the logs. */
    private static long inferenceConnections() {
        long files = ((UnixOperatingSystemMXBean) ManagementFactory.getOperatingSystemMXBean())
                             .getMaxFileDescriptorCount();
        long wanted = Long.parseLong(Jvm.setting("tsvllm_max_connections", "8192"));
        return Math.min(wanted, files / 4 * 3 - EXCESS_CONNECTIONS);
    }

    private void tick() {
        open.forEach(channel -> channel.pipeline().fireUserEventTriggered(Connection.TICK));
    }

    @Override
    protected synchronized void initChannel(Channel channel) {
        Refusal overLimit = null;
        if (open.size() < maxConnections) {
            open.add(channel);
        } else if (excess.size() < EXCESS_CONNECTIONS) {
            excess.add(channel);
            channel.eventLoop().schedule(() -> channel.close(), EXCESS_OPEN_S, SECONDS);
            overLimit = new Refusal(503, "connections",
                    "The server has its " + maxConnections
                            + " connections open (--max-connections).");
        } else {
            Counters.add("refusals", "connections");
            channel.close();
            return;
        }
        // TorchServe resets a connection to close it, which loses the end of a reply.
        channel.config().setOption(ChannelOption.SO_LINGER, -1);
        channel.config().setRecvByteBufAllocator(READ_SIZES);
        Client client = new Client(channel, port, tls != null || stockTls != null);
        Connection connection = new Connection(client, overLimit);
        ChannelPipeline pipeline = channel.pipeline();
        if (tls != null) {
            pipeline.addLast("ssl", tls.context.newHandler(channel.alloc()));
        } else if (stockTls != null) {
            pipeline.addLast("ssl", new ExtendedSSLHandler(stockTls, port));
        } else {
            channel.config().setOption(ChannelOption.ALLOW_HALF_CLOSURE, true);
            pipeline.addLast("half-close", new HalfClose(connection));
        }
        pipeline.addLast("decoder", new Codec.Decoder())
                .addLast("encoder", new Codec.Encoder(connection))
                .addLast("connection", connection)
                .addLast(port == ConnectorType.INFERENCE_CONNECTOR ? null : MANAGEMENT, "handler",
                        new ToTorchServe());
    }

    /** TorchServe's handler keeps no state, but lacks the mark that lets connections share it. */
    private final class ToTorchServe extends ChannelInboundHandlerAdapter {
        @Override
        public void channelRead(ChannelHandlerContext ctx, Object message) throws Exception {
            stockRoutes.channelRead(ctx, message);
        }
    }
}
