package tsvllm.http;

/** Writes Prometheus's text format. */
public final class MetricsPage {
    private final StringBuilder text = new StringBuilder();
    private String family;

    /** Starts the series that the next samples belong to. */
    public void family(String name, String type, String help) {
        family = name;
        text.append("# HELP " + name + " " + help + "\n# TYPE " + name + " " + type + "\n");
    }

    /** The labels are names and values in turn. */
    public void sample(Number value, String... labels) {
        text.append(family);
        for (int i = 0; i < labels.length; i += 2) {
            String escaped = labels[i + 1].replaceAll("[\"\\\\]", "\\\\$0").replace("\n", "\\n");
            text.append(i == 0 ? "{" : ",").append(labels[i] + "=\"" + escaped + "\"");
        }
        text.append(labels.length > 0 ? "} " : " ").append(value).append('\n');
    }

    @Override
    public String toString() {
        return text.toString();
    }
}
