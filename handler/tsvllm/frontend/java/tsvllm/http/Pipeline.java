package tsvllm.http;

import io.netty.channel.AdaptiveRecvByteBufAllocator;
import io.netty.channel.Channel;
import io.netty.channel.ChannelHandler;
import io.netty.channel.ChannelHandlerContext;
import io.netty.channel.ChannelInboundHandler;
import io.netty.channel.ChannelInboundHandlerAdapter;
import io.netty.channel.ChannelOption;
import io.netty.channel.ChannelOutboundHandlerAdapter;
import io.netty.channel.ChannelPipeline;
import io.netty.handler.codec.http.HttpObjectAggregator;
import io.netty.util.concurrent.DefaultEventExecutorGroup;
import io.netty.util.concurrent.DefaultThreadFactory;
import io.netty.util.concurrent.EventExecutorGroup;
import org.pytorch.serve.util.ConnectorType;
import tsvllm.torchserve.Counters;

/** Adds our handlers to a client's connection. */
public final class Pipeline {
    /** For work that would stall every stream if it ran on the network thread. */
    public static final EventExecutorGroup SLOW_WORK =
            new DefaultEventExecutorGroup(2, new DefaultThreadFactory("tsvllm-work", true));

    private static final EventExecutorGroup MANAGEMENT =
            new DefaultEventExecutorGroup(16, new DefaultThreadFactory("tsvllm-admin", true));
    private static final int MANAGEMENT_CONNECTIONS = 256;

    private final ConnectorType port;
    private final ConnectionLimit limit;
    /** Null unless `tsvllm serve` was given a certificate. */
    private final Tls tls;

    public Pipeline(ConnectorType port) {
        boolean inference = port == ConnectorType.INFERENCE_CONNECTOR || port == ConnectorType.ALL;
        this.port = port;
        this.limit = new ConnectionLimit(inference ? ConnectionLimit.MAX : MANAGEMENT_CONNECTIONS);
        this.tls = inference ? Tls.fromSettings() : null;
    }

    /** TorchServe has put its own handlers in already. */
    public void extend(Channel channel) {
        ConnectionLimit.Place place = limit.add(channel);
        if (place == ConnectionLimit.Place.FAR_OVER) {
            Counters.add("refusals", "connections");
            channel.close();
            return;
        }
        // TorchServe resets a connection to close it, which loses the end of a reply.
        channel.config().setOption(ChannelOption.SO_LINGER, -1);
        channel.config().setRecvByteBufAllocator(new AdaptiveRecvByteBufAllocator());
        ChannelPipeline pipeline = channel.pipeline();
        if (tls != null) {
            pipeline.addFirst("ssl", tls.newHandler());
        }
        Client client = new Client(channel, port, pipeline.get("ssl") != null);
        BodyBudget budget = new BodyBudget();
        Connection connection = new Connection(client, budget);
        if (!client.tls) {
            channel.config().setOption(ChannelOption.ALLOW_HALF_CLOSURE, true);
            pipeline.addFirst("half-close", new HalfClose(connection));
        }
        pipeline.addFirst("pause", new Pause());
        pipeline.replace("http", "decoder", new Codec.Decoder());
        pipeline.addAfter("decoder", "encoder", new Codec.Encoder(connection));
        boolean overLimit = place == ConnectionLimit.Place.OVER;
        pipeline.addAfter(
                "encoder", "guard", new RequestGuard(client, connection, budget, overLimit));
        // The guard limits a body's size. By default, this copies it for every 1,024 pieces.
        HttpObjectAggregator aggregator = new HttpObjectAggregator(Integer.MAX_VALUE);
        aggregator.setMaxCumulationBufferComponents(1 << 16);
        pipeline.replace("aggregator", "aggregator", aggregator);
        pipeline.addBefore("handler", "slow-reader", new SlowReaderGuard());
        pipeline.addBefore("handler", "connection", connection);
        if (port != ConnectorType.INFERENCE_CONNECTOR) {
            // Registering a model blocks until it has loaded.
            pipeline.addLast(MANAGEMENT, "handler", new Moved(pipeline.remove("handler")));
        }
    }

    /** While reading is paused, Netty's decoders would still ask for the rest of a message. */
    private static final class Pause extends ChannelOutboundHandlerAdapter {
        @Override
        public void read(ChannelHandlerContext ctx) {
            if (ctx.channel().config().isAutoRead()) {
                ctx.read();
            }
        }
    }

    /** Netty adds a handler to a pipeline only once, so the second time it needs a wrapper. */
    private static final class Moved extends ChannelInboundHandlerAdapter {
        private final ChannelInboundHandler inner;

        Moved(ChannelHandler inner) {
            this.inner = (ChannelInboundHandler) inner;
        }

        @Override
        public void channelRead(ChannelHandlerContext ctx, Object message) throws Exception {
            inner.channelRead(ctx, message);
        }
    }
}
