package tsvllm.workers;

import com.google.common.hash.HashCode;
import com.google.common.hash.Hasher;
import com.google.common.hash.Hashing;
import java.util.List;

/** Tells whether two requests are the same. Only those of the same size are ever hashed. */
final class Fingerprint {
    private int size;
    private List<byte[]> parts;
    private HashCode digest;

    Fingerprint(List<byte[]> parts) {
        this.parts = parts;
        parts.forEach(part -> size += part.length);
    }

    /** Hashes the request and drops its bytes, so that a stored fingerprint holds no body. */
    synchronized HashCode digest() {
        if (digest == null) {
            Hasher sha = Hashing.sha256().newHasher();
            parts.forEach(sha::putBytes);
            digest = sha.hash();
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
        return other instanceof Fingerprint && digest().equals(((Fingerprint) other).digest());
    }
}
