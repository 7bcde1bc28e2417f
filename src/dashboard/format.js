// Numbers in words. Durations are in seconds.

const NONE = "–";

export const count = (number) => number.toLocaleString("en-US");
export const counted = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
export const compact = new Intl.NumberFormat("en-US", { notation: "compact" }).format;

const digits = (value) => String(Number(value.toFixed(value < 9.95 ? 1 : 0)));

export function duration(seconds) {
  if (seconds == null) return NONE;
  if (seconds < 0.9995) return `${digits(seconds * 1000)} ms`;
  if (seconds < 120) return `${digits(seconds)} s`;
  return seconds < 7200 ? `${digits(seconds / 60)} min` : `${digits(seconds / 3600)} h`;
}

export function bytes(size) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(1, size)) / 10));
  return `${digits(size / 1024 ** power)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

/** The parts of a lag, in the order in which a commit meets them. */
export const PARTS = [["replication", "Replication"], ["apply", "Apply"], ["lock_wait", "Lock wait"]];

export const lagText = (lag) => (lag ? duration(lag.total) : "idle");
