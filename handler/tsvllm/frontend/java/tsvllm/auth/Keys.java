package tsvllm.auth;

import static java.nio.charset.StandardCharsets.ISO_8859_1;
import static java.nio.charset.StandardCharsets.UTF_8;

import com.google.common.hash.Hashing;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Locale;
import java.util.Map;
import java.util.stream.Collectors;
import java.util.stream.Stream;
import org.pytorch.serve.util.TokenAuthorization;
import org.pytorch.serve.util.TokenAuthorization.TokenType;
import tsvllm.http.Cors;
import tsvllm.torchserve.Jvm;

/** Finds the caller for a key: a fixed one, one from the keys file, or a token of TorchServe's. */
public final class Keys {
    private static final boolean HAS_FILE = !Jvm.setting("tsvllm_keys_file", "").isEmpty();
    private static final Map<String, Caller> FIXED = fixedKeys();
    /** The keys of the file. Like the fixed ones, they are found by their SHA-256, in hex. */
    private static volatile Map<String, Caller> named = Map.of();
    private static volatile Map<String, Caller> byName =
            FIXED.values().stream().collect(Collectors.toMap(key -> key.name, key -> key));

    private static Map<String, Caller> fixedKeys() {
        List<String> digests = new ArrayList<>();
        listed("VLLM_API_KEY").forEach(key -> digests.add(digest(key.getBytes(UTF_8))));
        digests.addAll(listed("TSVLLM_KEY_DIGESTS"));
        Map<String, Caller> fixed = new HashMap<>();
        for (int i = 0; i < digests.size(); i++) {
            Caller caller = new Caller("api-key-" + (i + 1), Role.ADMIN);
            fixed.putIfAbsent(digests.get(i).toLowerCase(Locale.ROOT), caller);
        }
        return fixed;
    }

    public static void update(List<Caller> keys) {
        keys.forEach(key -> Allowance.of(key.name).setLimits(key));
        byName = Stream.concat(FIXED.values().stream(), keys.stream())
                         .collect(Collectors.toMap(key -> key.name, Caller::forBatch));
        named = keys.stream().collect(Collectors.toMap(key -> key.sha256, key -> key));
    }

    /** The caller for a batch, by its key's name, which is empty on a server that has no keys. */
    public static Caller named(String name) {
        if (name.isEmpty() && FIXED.isEmpty() && !HAS_FILE) {
            return Caller.ANYONE;
        }
        return byName.getOrDefault(name, Caller.VISITOR);
    }

    /** Whether the key has left the keys file since it was presented. */
    public static boolean isRevoked(Caller caller) {
        return caller.isFromFile()
                && !(caller.isBatch ? byName.containsKey(caller.name)
                                    : named.containsKey(caller.sha256));
    }

    public static boolean areRequired() {
        return !FIXED.isEmpty() || HAS_FILE || TokenAuthorization.isEnabled();
    }

    /** Either header may be null. With no good key in them, the caller is a visitor. */
    static Caller identify(String authorization, String apiKey, TokenType type) {
        if (!areRequired()) {
            return Caller.ANYONE;
        }
        boolean isBearer =
                authorization != null && authorization.regionMatches(true, 0, "Bearer ", 0, 7);
        for (String key : new String[] {isBearer ? authorization.substring(7) : null, apiKey}) {
            if (key == null) {
                continue;
            }
            // Netty gives a header's bytes as Latin-1.
            String digest = digest(key.trim().getBytes(ISO_8859_1));
            Caller caller = FIXED.getOrDefault(digest, named.get(digest));
            if (caller != null) {
                return caller;
            }
            if (TokenAuthorization.isEnabled()
                    && TokenAuthorization.checkTokenAuthorization(key.trim(), type)) {
                return Caller.ANYONE;
            }
        }
        return Caller.VISITOR;
    }

    private static List<String> listed(String variable) {
        return Cors.split(System.getenv().getOrDefault(variable, ""));
    }

    private static String digest(byte[] key) {
        return Hashing.sha256().hashBytes(key).toString();
    }
}
