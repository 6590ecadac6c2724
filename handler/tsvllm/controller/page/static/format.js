// Numbers and times as people read them.

export const NONE = "–";

const formatter = (options) => new Intl.NumberFormat("en", options).format;
const dates = (options) => {
  const { format } = new Intl.DateTimeFormat("en", { hourCycle: "h23", ...options });
  return (seconds) => format(seconds * 1000);
};

export const whole = formatter({ maximumFractionDigits: 0 });
export const short = formatter({ notation: "compact", maximumSignificantDigits: 3 });
export const percent = formatter({ style: "percent" });

export const clock = dates({ timeStyle: "medium" });
export const dayAndTime = dates({
  month: "short",
  day: "numeric",
  hour: "2-digit",
  minute: "2-digit",
});
export const utcDay = dates({ month: "short", day: "numeric", timeZone: "UTC" });

export const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;

export const sum = (items, figureOf) => items.reduce((total, item) => total + figureOf(item), 0);

export function duration(ms) {
  if (ms < 999.5) return `${whole(ms)} ms`;
  if (ms < 120_000) return `${short(ms / 1000)} s`;
  return ms < 7_200_000 ? `${short(ms / 60_000)} min` : `${short(ms / 3_600_000)} h`;
}

export const memory = (bytes) => (bytes ? `${(bytes / 2 ** 30).toFixed(1)} GiB` : NONE);
