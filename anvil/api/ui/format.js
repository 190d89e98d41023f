// Display formats. A null or undefined number or timestamp is shown as a dash, never as zero.

export const MISSING_VALUE = "–";

const LONG_DURATION_UNITS = [
  { unitMs: 60_000, symbol: "min" },
  { unitMs: 3_600_000, symbol: "h" },
  { unitMs: 86_400_000, symbol: "d" },
];

const makeNullSafe = (formatValue) => (value) =>
  value == null ? MISSING_VALUE : formatValue(value);
const makeNumberFormatter = (options) => makeNullSafe(new Intl.NumberFormat("en", options).format);
const makeTimeFormatter = (options) => {
  const { format } = new Intl.DateTimeFormat(undefined, { hourCycle: "h23", ...options });
  // Some endpoints return Unix time in seconds, and others an ISO 8601 string.
  return makeNullSafe((timestamp) => {
    const date = new Date(typeof timestamp === "number" ? timestamp * 1000 : timestamp);
    return Number.isNaN(date.getTime()) ? String(timestamp) : format(date);
  });
};

/** Return a number rounded to an integer, such as "7,200". */
export const formatInteger = makeNumberFormatter({ maximumFractionDigits: 0 });

/** Return a number with at most three significant digits, such as "7.2K". */
export const formatCompact = makeNumberFormatter({
  notation: "compact",
  maximumSignificantDigits: 3,
});

/** Return a ratio as a percentage, such as "75%". */
export const formatPercent = makeNumberFormatter({ style: "percent" });

/** Return a timestamp's local time with seconds, such as "14:05:09". */
export const formatTime = makeTimeFormatter({ timeStyle: "medium" });

/** Return a timestamp's local time without seconds, such as "14:05". */
export const formatShortTime = makeTimeFormatter({ timeStyle: "short" });

/** Return a timestamp's local date and time. */
export const formatDateTime = makeTimeFormatter({ dateStyle: "medium", timeStyle: "medium" });

/** Return an amount in dollars with two decimals, or four if it is a fraction of a cent. */
export const formatUsd = makeNullSafe(
  (amount) => `$${amount.toFixed(amount > 0 && amount < 0.01 ? 4 : 2)}`,
);

/** Return a context size, in units of 1,024 tokens if it is a multiple of that: 32768 is "32K". */
export const formatContextSize = makeNullSafe((tokenCount) =>
  tokenCount % 1024 ? formatCompact(tokenCount) : `${tokenCount / 1024}K`,
);

/** Return `count` followed by `noun`, which is pluralized unless `count` is 1. */
export const formatCount = (count, noun) =>
  `${formatInteger(count)} ${noun}${count === 1 ? "" : "s"}`;

/** Return a snake_case `code` with spaces for its underscores. */
export const humanizeCode = (code) => code.replaceAll("_", " ");

/** Return a duration in milliseconds in the largest unit that fits, such as "1.5 min". */
export const formatDuration = makeNullSafe((ms) => {
  if (ms < 999.5) return `${formatCompact(ms < 10 ? Math.round(ms * 10) / 10 : Math.round(ms))} ms`;
  if (ms < 60_000) return `${formatCompact(ms / 1000)} s`;
  const { unitMs, symbol } = LONG_DURATION_UNITS.findLast((unit) => ms >= unit.unitMs);
  return `${Math.round((ms / unitMs) * 10) / 10} ${symbol}`;
});

/** Return a byte count in binary units, such as "20 GiB". */
export const formatBytes = makeNullSafe((byteCount) => {
  const exponent = Math.min(3, Math.floor(Math.log2(byteCount || 1) / 10));
  return `${Math.round((byteCount / 1024 ** exponent) * 10) / 10} ${["B", "KiB", "MiB", "GiB"][exponent]}`;
});
