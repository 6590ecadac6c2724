package tsvllm.auth;

import static java.nio.charset.StandardCharsets.ISO_8859_1;
import static java.nio.charset.StandardCharsets.UTF_8;

import io.netty.buffer.ByteBufUtil;
import java.security.MessageDigest;
import java.security.NoSuchAlgorithmException;
import java.util.ArrayList;
import java.util.List;
import org.pytorch.serve.util.TokenAuthorization;
import org.pytorch.serve.util.TokenAuthorization.TokenType;

/** Our fixed keys, and TorchServe's expiring tokens. Either one lets a request in. */
public final class Keys {
    public static final String ADVICE =
            "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY'.";

    private static final List<byte[]> DIGESTS = new ArrayList<>();

    static {
        for (String key : listed("VLLM_API_KEY")) {
            DIGESTS.add(digest(key.getBytes(UTF_8)));
        }
        for (String hex : listed("TSVLLM_KEY_DIGESTS")) {
            DIGESTS.add(ByteBufUtil.decodeHexDump(hex));
        }
    }

    private Keys() {}

    /** Whether a request with these two headers, either of which may be null, gets in. */
    public static boolean admit(String authorization, String apiKey, TokenType type) {
        boolean tokens = TokenAuthorization.isEnabled();
        if (DIGESTS.isEmpty() && !tokens) {
            return true;
        }
        boolean isBearer =
                authorization != null && authorization.regionMatches(true, 0, "Bearer ", 0, 7);
        for (String key : new String[] {isBearer ? authorization.substring(7) : null, apiKey}) {
            if (key == null) {
                continue;
            }
            // Netty gives a header's bytes as Latin-1.
            byte[] given = digest(key.trim().getBytes(ISO_8859_1));
            if (DIGESTS.stream().anyMatch(known -> MessageDigest.isEqual(known, given))
                    || tokens && TokenAuthorization.checkTokenAuthorization(key.trim(), type)) {
                return true;
            }
        }
        return false;
    }

    private static List<String> listed(String variable) {
        List<String> items = new ArrayList<>();
        for (String item : System.getenv().getOrDefault(variable, "").split(",")) {
            if (!item.isBlank()) {
                items.add(item.trim());
            }
        }
        return items;
    }

    private static byte[] digest(byte[] key) {
        try {
            return MessageDigest.getInstance("SHA-256").digest(key);
        } catch (NoSuchAlgorithmException e) {
            throw new IllegalStateException(e);
        }
    }
}
