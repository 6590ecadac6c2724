package tsvllm.torchserve;

import java.io.File;
import java.io.IOException;
import java.lang.invoke.MethodHandles;
import java.net.URISyntaxException;
import java.net.URL;
import java.net.URLClassLoader;
import java.util.Map;
import java.util.jar.JarFile;
import org.pytorch.serve.ModelServer;
import org.pytorch.serve.grpcimpl.GRPCServiceFactory;

/**
 * Puts two classes of ours in place of TorchServe's. Its jar comes first on the class path, so ours
 * are defined by hand before anything asks for them. The originals get a loader of their own.
 */
public final class ClassReplacer {
    /** Each name, with a class of the same package. */
    private static final Map<String, Class<?>> NEIGHBOURS =
            Map.of("org.pytorch.serve.ServerInitializer", ModelServer.class,
                    "org.pytorch.serve.grpcimpl.GRPCInterceptor", GRPCServiceFactory.class);

    private static final ClassLoader ORIGINALS = new URLClassLoader(
            new URL[] {jarOf(ModelServer.class)}, ModelServer.class.getClassLoader()) {
        @Override
        protected synchronized Class<?> loadClass(String name, boolean resolve)
                throws ClassNotFoundException {
            if (!NEIGHBOURS.containsKey(name.split("\\$")[0])) {
                return super.loadClass(name, resolve);
            }
            Class<?> loaded = findLoadedClass(name);
            return loaded != null ? loaded : findClass(name);
        }
    };

    private static URL jarOf(Class<?> member) {
        return member.getProtectionDomain().getCodeSource().getLocation();
    }

    static void install() {
        try (JarFile jar = new JarFile(new File(jarOf(ClassReplacer.class).toURI()))) {
            for (Map.Entry<String, Class<?>> replacement : NEIGHBOURS.entrySet()) {
                String file = replacement.getKey().replace('.', '/') + ".class";
                MethodHandles.privateLookupIn(replacement.getValue(), MethodHandles.lookup())
                        .defineClass(jar.getInputStream(jar.getEntry(file)).readAllBytes());
            }
        } catch (IOException | URISyntaxException | IllegalAccessException e) {
            // Going on would leave the ports open without our keys.
            throw new IllegalStateException("tsvllm's plugin cannot be installed", e);
        }
    }

    public static Object newOriginal(Class<?> replacement, Object... arguments) {
        try {
            Class<?> original = ORIGINALS.loadClass(replacement.getName());
            return original.getConstructors()[0].newInstance(arguments);
        } catch (ReflectiveOperationException e) {
            throw new IllegalStateException(e);
        }
    }
}
