package tsvllm.http;

import static java.nio.charset.StandardCharsets.ISO_8859_1;

import io.grpc.netty.shaded.io.netty.handler.ssl.CipherSuiteConverter;
import io.netty.handler.ssl.SslHandler;
import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.security.GeneralSecurityException;
import java.security.KeyStore;
import java.security.cert.Certificate;
import java.util.Arrays;
import java.util.Set;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.locks.LockSupport;
import javax.net.ssl.KeyManagerFactory;
import javax.net.ssl.SSLContext;
import javax.net.ssl.SSLEngine;
import javax.net.ssl.TrustManagerFactory;
import tsvllm.torchserve.Jvm;

/** TLS by the --ssl-* options of `vllm serve`. TorchServe's own has only RSA keys and TLS 1.2. */
final class Tls {
    private static final String[] PROTOCOLS = {"TLSv1.3", "TLSv1.2"};
    private static final char[] NO_PASSWORD = {};
    private static final int OPTIONAL = 1;
    private static final int REQUIRED = 2;

    private final Path certificateFile = Path.of(Jvm.setting("tsvllm_ssl_certfile", ""));
    private final Path keyFile = Path.of(Jvm.setting("tsvllm_ssl_keyfile", ""));
    private final String authorities = Jvm.setting("tsvllm_ssl_ca_certs", "");
    private final int clientCertificates =
            Integer.parseInt(Jvm.setting("tsvllm_ssl_cert_reqs", "0"));
    private final String[] ciphers;
    private volatile SSLContext context;

    private Tls() throws IOException, GeneralSecurityException {
        context = load();
        Set<String> known = Set.of(context.getDefaultSSLParameters().getCipherSuites());
        ciphers =
                Arrays.stream(Jvm.setting("tsvllm_ssl_ciphers", "").split(":"))
                        .map(name
                                -> known.contains(name) ? name
                                                        : CipherSuiteConverter.toJava(name, "TLS"))
                        .filter(name -> name != null && known.contains(name))
                        .toArray(String[] ::new);
    }

    /** Null if no certificate is set. */
    static Tls fromSettings() {
        if (Jvm.setting("tsvllm_ssl_certfile", "").isEmpty()) {
            return null;
        }
        try {
            Tls tls = new Tls();
            if (Boolean.parseBoolean(Jvm.setting("tsvllm_enable_ssl_refresh", "false"))) {
                Jvm.daemon("tsvllm-certificates", tls::followFiles);
            }
            return tls;
        } catch (IOException | GeneralSecurityException e) {
            throw new IllegalStateException("Java cannot use the TLS files: " + e, e);
        }
    }

    SslHandler newHandler() {
        SSLEngine engine = context.createSSLEngine();
        engine.setUseClientMode(false);
        engine.setEnabledProtocols(PROTOCOLS);
        engine.setEnabledCipherSuites(ciphers);
        if (clientCertificates == REQUIRED) {
            engine.setNeedClientAuth(true);
        } else if (clientCertificates == OPTIONAL) {
            engine.setWantClientAuth(true);
        }
        return new SslHandler(engine);
    }

    private SSLContext load() throws IOException, GeneralSecurityException {
        Certificate[] chain = Pem.certificates(certificateFile).toArray(new Certificate[0]);
        KeyStore own = emptyStore();
        own.setKeyEntry(
                "server", Pem.privateKey(keyFile, chain[0].getPublicKey()), NO_PASSWORD, chain);
        KeyManagerFactory keys = KeyManagerFactory.getInstance("SunX509");
        keys.init(own, NO_PASSWORD);

        // Only the listed authorities vouch for clients, never the public ones that Java knows.
        KeyStore trusted = emptyStore();
        if (!authorities.isEmpty()) {
            for (Certificate each : Pem.certificates(Path.of(authorities))) {
                trusted.setCertificateEntry("authority-" + trusted.size(), each);
            }
        }
        TrustManagerFactory trust = TrustManagerFactory.getInstance("PKIX");
        trust.init(trusted);

        SSLContext loaded = SSLContext.getInstance("TLS");
        loaded.init(keys.getKeyManagers(), trust.getTrustManagers(), null);
        return loaded;
    }

    private static KeyStore emptyStore() throws IOException, GeneralSecurityException {
        KeyStore store = KeyStore.getInstance("JKS");
        store.load(null, null);
        return store;
    }

    private void followFiles() {
        String seen = null;
        while (true) {
            String now = contents();
            if (!now.equals(seen)) {
                reload(seen == null);
            }
            seen = now;
            LockSupport.parkNanos(TimeUnit.SECONDS.toNanos(1));
        }
    }

    private void reload(boolean first) {
        try {
            context = load();
            if (!first) {
                Jvm.LOG.info("the TLS files were read again");
            }
        } catch (IOException | GeneralSecurityException | IllegalArgumentException e) {
            Jvm.LOG.warn("the last good TLS certificate stays in use: {}", e.toString());
        }
    }

    private String contents() {
        try {
            String trusted =
                    authorities.isEmpty() ? "" : Files.readString(Path.of(authorities), ISO_8859_1);
            return Files.readString(certificateFile, ISO_8859_1)
                    + Files.readString(keyFile, ISO_8859_1) + trusted;
        } catch (IOException e) {
            return "";
        }
    }
}
