package tsvllm.http;

import io.netty.bootstrap.ServerBootstrap;
import io.netty.channel.ChannelHandler;
import io.netty.channel.ChannelOption;
import io.netty.channel.epoll.EpollServerSocketChannel;
import org.pytorch.serve.util.ConfigManager;
import org.pytorch.serve.util.Connector;
import tsvllm.torchserve.Jvm;

/** Opens the inference port on an IPv6 address, which TorchServe's settings cannot spell. */
public final class Ipv6Listener {
    private static final int BACKLOG = 1024;

    private Ipv6Listener() {}

    public static void openIfAsked(ChannelHandler initializer) {
        String host = Jvm.setting("tsvllm_ipv6_host", "");
        if (host.isEmpty()) {
            return;
        }
        int port = Integer.parseInt(Jvm.setting("tsvllm_ipv6_port", ""));
        new ServerBootstrap()
                .group(Connector.newEventLoopGroup(ConfigManager.getInstance().getNettyThreads()))
                .channel(EpollServerSocketChannel.class)
                .option(ChannelOption.SO_BACKLOG, BACKLOG)
                .childOption(ChannelOption.SO_KEEPALIVE, true)
                .childHandler(initializer)
                .bind(host, port)
                .syncUninterruptibly();
    }
}
