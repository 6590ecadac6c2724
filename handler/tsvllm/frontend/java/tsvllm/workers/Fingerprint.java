package tsvllm.workers;

import java.security.MessageDigest;
import java.security.NoSuchAlgorithmException;
import java.util.Arrays;
import java.util.List;

/** Tells whether two requests are the same. Only those of the same size are ever hashed. */
public final class Fingerprint {
    private final int size;
    private List<byte[]> parts;
    private byte[] digest;

    Fingerprint(List<byte[]> parts) {
        this.parts = parts;
        this.size = parts.stream().mapToInt(part -> part.length).sum();
    }

    /** From now on it holds none of the request's text. */
    synchronized byte[] digest() {
        if (digest == null) {
            try {
                MessageDigest sha = MessageDigest.getInstance("SHA-256");
                parts.forEach(sha::update);
                digest = sha.digest();
            } catch (NoSuchAlgorithmException e) {
                throw new IllegalStateException(e);
            }
            parts = null;
        }
        return digest;
    }

    @Override
    public int hashCode() {
        return size;
    }

    @Override
    public boolean equals(Object other) {
        return other instanceof Fingerprint
                && Arrays.equals(digest(), ((Fingerprint) other).digest());
    }
}
