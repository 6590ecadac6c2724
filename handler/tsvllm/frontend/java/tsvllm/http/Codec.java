package tsvllm.http;

import io.netty.handler.codec.DateFormatter;
import io.netty.handler.codec.http.HttpMessage;
import io.netty.handler.codec.http.HttpMethod;
import io.netty.handler.codec.http.HttpRequestDecoder;
import io.netty.handler.codec.http.HttpResponse;
import io.netty.handler.codec.http.HttpResponseEncoder;
import java.util.Date;
import tsvllm.torchserve.Jvm;

/** Netty's reader and writer of HTTP, with the checks and headers that it lacks. */
final class Codec {
    /** For the request line, and again for the headers. A login proxy's cookies can be long. */
    static final int MAX_HEAD_BYTES =
            Integer.parseInt(Jvm.setting("tsvllm_max_head_bytes", "65536"));
    private static final int PIECE_BYTES = 64 << 10;

    static boolean isEventStream(HttpResponse head) {
        return head.headers().get("content-type", "").startsWith(Exchange.EVENT_STREAM);
    }

    static final class Decoder extends HttpRequestDecoder {
        Decoder() {
            super(MAX_HEAD_BYTES, MAX_HEAD_BYTES, PIECE_BYTES);
        }

        /** A proxy might end such a body elsewhere, and take the rest for another request. */
        @Override
        protected void handleTransferEncodingChunkedWithContentLength(HttpMessage head) {
            throw new IllegalArgumentException("both Content-Length and Transfer-Encoding");
        }
    }

    static final class Encoder extends HttpResponseEncoder {
        private final Connection connection;

        Encoder(Connection connection) {
            this.connection = connection;
        }

        @Override
        protected boolean isContentAlwaysEmpty(HttpResponse head) {
            return connection.current != null
                    && connection.current.request.method() == HttpMethod.HEAD
                    || super.isContentAlwaysEmpty(head);
        }

        @Override
        protected void sanitizeHeadersBeforeEncode(HttpResponse head, boolean alwaysEmpty) {
            super.sanitizeHeadersBeforeEncode(head, alwaysEmpty);
            head.headers().set("date", DateFormatter.format(new Date()));
            if (isEventStream(head)) {
                head.headers().set("x-accel-buffering", "no"); // or nginx holds the events back
            }
        }
    }
}
