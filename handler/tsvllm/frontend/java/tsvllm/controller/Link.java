package tsvllm.controller;

import static java.nio.charset.StandardCharsets.UTF_8;

import io.netty.channel.Channel;
import io.netty.channel.ChannelFuture;
import io.netty.channel.ChannelFutureListener;
import io.netty.channel.ChannelHandler;
import io.netty.channel.ChannelHandlerContext;
import io.netty.channel.EventLoopGroup;
import io.netty.channel.SimpleChannelInboundHandler;
import io.netty.channel.epoll.EpollDomainSocketChannel;
import io.netty.channel.epoll.EpollEventLoopGroup;
import io.netty.channel.unix.DomainSocketAddress;
import io.netty.handler.codec.LineBasedFrameDecoder;
import io.netty.handler.codec.string.StringDecoder;
import io.netty.handler.codec.string.StringEncoder;
import java.nio.file.Path;
import java.util.Map;
import java.util.concurrent.TimeUnit;
import org.pytorch.serve.wlm.ModelManager;
import tsvllm.protocol.Message;
import tsvllm.torchserve.Jvm;
import tsvllm.workers.Registry;

/**
 * The socket to the controller, which carries one JSON object a line. Nothing here waits for the
 * controller, so loaded models serve on while it is busy.
 */
public final class Link extends SimpleChannelInboundHandler<String> {
    static final EventLoopGroup LOOP = new EpollEventLoopGroup(1, Jvm.threads("tsvllm-link"));

    private static volatile Path folder;
    private static volatile Channel channel;

    private Link() {}

    /** Connects to the controller that has its sockets in this folder, now and after each loss. */
    public static void keepOpen(Path socketFolder) {
        folder = socketFolder;
        Runnable again = () -> LOOP.schedule(() -> keepOpen(folder), 100, TimeUnit.MILLISECONDS);
        if (ModelManager.getInstance() == null) { // TorchServe loads its plugins first
            again.run();
            return;
        }
        ChannelFuture opened = connect("link", new LineBasedFrameDecoder(Integer.MAX_VALUE),
                new StringDecoder(UTF_8), new StringEncoder(UTF_8), new Link());
        opened.channel().closeFuture().addListener(closed -> again.run());
    }

    /** Opens a connection to the controller's socket of this name. */
    public static ChannelFuture connect(String socket, ChannelHandler... handlers) {
        Channel made = new EpollDomainSocketChannel();
        made.pipeline().addLast(handlers);
        LOOP.register(made);
        return made.connect(new DomainSocketAddress(folder + "/" + socket))
                .addListener(ChannelFutureListener.CLOSE_ON_FAILURE);
    }

    /**
     * Whether the controller is reading. If not, callers skip the messages that it has not asked
     * for, so that those do not pile up.
     */
    public static boolean isReading() {
        return channel != null && channel.isWritable();
    }

    public static void send(Map<String, Object> message) {
        channel.writeAndFlush(Message.JSON.toJson(message) + "\n");
    }

    /** The rows go in a line of their own, since Gson would have to parse those of the workers. */
    public static void sendRows(Iterable<Object> rows) {
        channel.writeAndFlush("{\"rows\":" + rows + "}\n");
    }

    @Override
    public void channelActive(ChannelHandlerContext ctx) {
        channel = ctx.channel();
    }

    @Override
    protected void channelRead0(ChannelHandlerContext ctx, String line) {
        Registry.THREAD.execute(() -> {
            Call call = Message.JSON.fromJson(line, Call.class);
            try {
                call.run();
            } catch (Exception e) {
                send(Map.of("id", call.id, "error", String.valueOf(e.getMessage())));
            }
        });
    }

    @Override
    public void exceptionCaught(ChannelHandlerContext ctx, Throwable cause) {
        ctx.close();
    }
}
