package tsvllm.http;

import static java.nio.charset.StandardCharsets.ISO_8859_1;

import java.io.ByteArrayInputStream;
import java.io.ByteArrayOutputStream;
import java.io.IOException;
import java.io.InputStream;
import java.nio.file.Files;
import java.nio.file.Path;
import java.security.GeneralSecurityException;
import java.security.KeyException;
import java.security.KeyFactory;
import java.security.PrivateKey;
import java.security.PublicKey;
import java.security.Signature;
import java.security.cert.Certificate;
import java.security.cert.CertificateFactory;
import java.security.spec.PKCS8EncodedKeySpec;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.Base64;
import java.util.List;
import java.util.Map;
import java.util.regex.Matcher;
import java.util.regex.Pattern;

/** Reads certificates and keys as OpenSSL writes them. Java by itself takes only PKCS #8 keys. */
final class Pem {
    private static final Pattern BLOCK =
            Pattern.compile("-----BEGIN ([A-Z ]+)-----([^-]+)-----END");
    private static final Map<String, String> SIGNATURES =
            Map.of("RSA", "SHA256withRSA", "EC", "SHA256withECDSA", "EdDSA", "EdDSA");
    private static final int SEQUENCE = 0x30;
    private static final int OCTET_STRING = 0x04;
    private static final byte[] VERSION_0 = {2, 1, 0};

    private Pem() {}

    static List<Certificate> certificates(Path file) throws IOException, GeneralSecurityException {
        List<Certificate> found = new ArrayList<>();
        for (Matcher block = blocks(file); block.find();) {
            if (block.group(1).endsWith("CERTIFICATE")) {
                InputStream bytes = new ByteArrayInputStream(content(block));
                found.add(CertificateFactory.getInstance("X.509").generateCertificate(bytes));
            }
        }
        if (found.isEmpty()) {
            throw new GeneralSecurityException(file + " holds no certificate");
        }
        return found;
    }

    /** The key in the file, which must be the one that belongs to this public key. */
    static PrivateKey privateKey(Path file, PublicKey match)
            throws IOException, GeneralSecurityException {
        for (Matcher block = blocks(file); block.find();) {
            if (block.group(1).endsWith("PRIVATE KEY")) {
                boolean bare = !block.group(1).equals("PRIVATE KEY");
                byte[] pkcs8 = bare ? wrap(content(block), match) : content(block);
                PrivateKey key = KeyFactory.getInstance(match.getAlgorithm())
                                         .generatePrivate(new PKCS8EncodedKeySpec(pkcs8));
                if (arePair(key, match)) {
                    return key;
                }
            }
        }
        throw new KeyException(file + " does not hold the certificate's key");
    }

    private static boolean arePair(PrivateKey key, PublicKey match)
            throws GeneralSecurityException {
        if (!SIGNATURES.containsKey(match.getAlgorithm())) {
            return true;
        }
        Signature signature = Signature.getInstance(SIGNATURES.get(match.getAlgorithm()));
        signature.initSign(key);
        signature.update(match.getEncoded());
        byte[] signed = signature.sign();
        signature.initVerify(match);
        signature.update(match.getEncoded());
        return signature.verify(signed);
    }

    /** PKCS #8 is a bare RSA or EC key behind the algorithm that the public key starts with too. */
    private static byte[] wrap(byte[] bare, PublicKey match) {
        byte[] info = match.getEncoded();
        int start = info[1] < 0 ? 2 + (info[1] & 0x7f) : 2;
        byte[] algorithm = Arrays.copyOfRange(info, start, start + 2 + info[start + 1]);
        return der(SEQUENCE, VERSION_0, algorithm, der(OCTET_STRING, bare));
    }

    private static byte[] der(int tag, byte[]... parts) {
        int length = Arrays.stream(parts).mapToInt(part -> part.length).sum();
        ByteArrayOutputStream out = new ByteArrayOutputStream();
        out.write(tag);
        if (length > 0xff) {
            out.write(0x82);
            out.write(length >> 8);
        } else if (length > 0x7f) {
            out.write(0x81);
        }
        out.write(length);
        Arrays.stream(parts).forEach(out::writeBytes);
        return out.toByteArray();
    }

    private static Matcher blocks(Path file) throws IOException {
        return BLOCK.matcher(Files.readString(file, ISO_8859_1));
    }

    private static byte[] content(Matcher block) {
        return Base64.getMimeDecoder().decode(block.group(2));
    }
}
