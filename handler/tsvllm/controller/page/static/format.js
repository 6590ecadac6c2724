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

const DAY = { month: "short", day: "numeric" };
export const clock = dates({ timeStyle: "medium" });
export const day = dates(DAY);
export const dayAndTime = dates({ ...DAY, hour: "2-digit", minute: "2-digit" });
export const date = dates({ dateStyle: "medium", timeStyle: "short" });
export const utcDay = dates({ ...DAY, timeZone: "UTC" });

export const capitalized = (text) => text[0].toUpperCase() + text.slice(1);

export const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;

export const sum = (items, figureOf) => items.reduce((total, item) => total + figureOf(item), 0);

export function duration(ms) {
  if (ms < 999.5) return `${whole(ms)} ms`;
  if (ms < 120_000) return `${short(ms / 1000)} s`;
  return ms < 7_200_000 ? `${short(ms / 60_000)} min` : `${short(ms / 3_600_000)} h`;
}

export const memory = (bytes) => (bytes ? `${(bytes / 2 ** 30).toFixed(1)} GiB` : NONE);
