package org.pytorch.serve;

import io.netty.channel.ChannelHandler;
import io.netty.handler.ssl.SslContext;
import org.pytorch.serve.util.ConnectorType;
import tsvllm.http.Pipeline;
import tsvllm.torchserve.ClassReplacer;

/** Takes the name of TorchServe's class, so that each connection gets our handlers. */
public final class ServerInitializer extends Pipeline {
    public ServerInitializer(SslContext tls, ConnectorType port) {
        super(port, tls,
                (ChannelHandler) ClassReplacer.newOriginal(ServerInitializer.class, null, port));
        start();
    }
}
