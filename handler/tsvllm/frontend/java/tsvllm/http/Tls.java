package tsvllm.http;

import static java.nio.charset.StandardCharsets.UTF_8;

import io.grpc.netty.shaded.io.netty.handler.ssl.CipherSuiteConverter;
import io.netty.handler.ssl.ClientAuth;
import io.netty.handler.ssl.SslContext;
import io.netty.handler.ssl.SslContextBuilder;
import io.netty.handler.ssl.SupportedCipherSuiteFilter;
import java.io.ByteArrayInputStream;
import java.io.File;
import java.io.IOException;
import java.security.KeyStore;
import java.util.ArrayList;
import java.util.List;
import java.util.Objects;
import java.util.concurrent.Executors;
import java.util.concurrent.TimeUnit;
import javax.net.ssl.KeyManagerFactory;
import tsvllm.torchserve.Jvm;

/** TLS by the --ssl-* options of `vllm serve`. TorchServe's own has only RSA keys and TLS 1.2. */
final class Tls {
    private static final String CERTIFICATE = Jvm.setting("tsvllm_ssl_certfile", "");
    private static final String KEY = Jvm.setting("tsvllm_ssl_keyfile", "");
    private static final String AUTHORITIES = Jvm.setting("tsvllm_ssl_ca_certs", "");
    /** Java opens no key store that lacks a password. This one only passes through a pipe. */
    private static final String PASSWORD = "tsvllm";

    private List<Long> loadedVersions = versions();
    volatile SslContext context = load();

    /** Null if no certificate is set. */
    static Tls fromSettings() {
        Tls tls = CERTIFICATE.isEmpty() ? null : new Tls();
        if (Boolean.parseBoolean(Jvm.setting("tsvllm_enable_ssl_refresh", "false"))) {
            Executors.newSingleThreadScheduledExecutor(Jvm.threads("tsvllm-certificates"))
                    .scheduleWithFixedDelay(tls::reloadIfChanged, 1, 1, TimeUnit.SECONDS);
        }
        return tls;
    }

    private static SslContext load() {
        List<String> ciphers = new ArrayList<>();
        for (String name : Jvm.setting("tsvllm_ssl_ciphers", "").split(":")) {
            ciphers.add(Objects.requireNonNullElse(CipherSuiteConverter.toJava(name, "TLS"), name));
        }
        int clientAuth = Integer.parseInt(Jvm.setting("tsvllm_ssl_cert_reqs", "0"));
        try {
            SslContextBuilder builder =
                    SslContextBuilder.forServer(readKey())
                            .protocols("TLSv1.3", "TLSv1.2")
                            .ciphers(ciphers, SupportedCipherSuiteFilter.INSTANCE)
                            .clientAuth(ClientAuth.values()[clientAuth]);
            // Only the listed authorities vouch for clients, never the public ones that Java knows.
            return (AUTHORITIES.isEmpty() ? builder.trustManager(List.of())
                                          : builder.trustManager(new File(AUTHORITIES)))
                    .build();
        } catch (Exception e) {
            throw new IllegalArgumentException(
                    "the TLS files cannot be used: " + e.getMessage(), e);
        }
    }

    /** Java reads few of the PEM forms that OpenSSL writes, so `tls.py` converts them. */
    private static KeyManagerFactory readKey() throws Exception {
        Process converter = new ProcessBuilder(Jvm.setting("tsvllm_python", ""), "-m",
                Jvm.setting("tsvllm_ssl_converter", ""), CERTIFICATE, KEY, PASSWORD)
                                    .start();
        byte[] pkcs12 = converter.getInputStream().readAllBytes();
        if (converter.waitFor() != 0) {
            throw new IOException(
                    new String(converter.getErrorStream().readAllBytes(), UTF_8).trim());
        }
        KeyStore store = KeyStore.getInstance("PKCS12");
        store.load(new ByteArrayInputStream(pkcs12), PASSWORD.toCharArray());
        KeyManagerFactory keys = KeyManagerFactory.getInstance("SunX509");
        keys.init(store, PASSWORD.toCharArray());
        return keys;
    }

    private void reloadIfChanged() {
        List<Long> versions = versions();
        try {
            if (!versions.equals(loadedVersions)) {
                loadedVersions = versions;
                context = load();
                Jvm.LOG.info("the TLS files were read again");
            }
        } catch (IllegalArgumentException e) {
            Jvm.LOG.warn("the last good TLS certificate stays in use: {}", e.getMessage());
        }
    }

    /** Each file's time follows its links, so it also changes when a link moves to a new file. */
    private static List<Long> versions() {
        return List.of(new File(CERTIFICATE).lastModified(), new File(KEY).lastModified(),
                new File(AUTHORITIES).lastModified());
    }
}
