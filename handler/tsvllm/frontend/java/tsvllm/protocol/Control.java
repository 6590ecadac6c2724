package tsvllm.protocol;

/** The values of {@link Header#CONTROL}. */
public final class Control {
    public static final String HELLO = "hello";
    public static final String CANCEL = "cancel";
    public static final String WITHDRAW = "withdraw";
    public static final String REVOKED = "revoked";

    private Control() {}
}
