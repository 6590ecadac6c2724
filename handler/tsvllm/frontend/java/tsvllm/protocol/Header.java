package tsvllm.protocol;

/** Only the plugin and a worker can send these: HTTP cannot spell a name with a colon. */
public final class Header {
    public static final String METHOD = ":method";
    public static final String PATH = ":path";
    public static final String REST = ":rest";
    public static final String QUERY = ":query";
    public static final String ID = ":id";
    public static final String CLIENT = ":client";
    public static final String SERVER = ":server";
    public static final String SCHEME = ":scheme";
    public static final String ROOT_PATH = ":root-path";
    public static final String KEY = ":key";
    public static final String KEY_WEIGHT = ":key-weight";
    public static final String CACHE_SCOPE = ":cache-scope";
    public static final String TOKENS_LEFT = ":tokens-left";
    public static final String RESERVATION = ":reservation";
    public static final String ADMIN = ":admin";
    public static final String BATCH = ":batch";
    public static final String HELD_S = ":held-s";
    public static final String GRPC_STREAM = ":grpc-stream";
    public static final String FALLBACK = ":fallback";
    public static final String CONTROL = ":control";
    public static final String ROW = ":row";
    public static final String CUT_SHORT = ":cut-short";
    public static final String KEEP_ALIVE = ":keep-alive";
    public static final String UNAVAILABLE = ":unavailable";
}
