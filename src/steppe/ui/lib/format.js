// Numbers and times, as people read them.

export const number = (value) => value.toLocaleString("en-US");
export const short = (id) => id.slice(0, 8);
export const count = (amount, noun) => `${number(amount)} ${noun}${amount === 1 ? "" : "s"}`;
export const sum = (items, pick = (item) => item) => items.reduce((total, item) => total + pick(item), 0);
export const percent = (share) => `${Math.round(share * 100)}%`;
export const sentence = (text) => text.charAt(0).toUpperCase() + text.slice(1);

function scaled(value, step, units) {
  let unit = 0;
  for (; value >= step && unit < units.length - 1; unit++) value /= step;
  return `${Number(value.toFixed(value < 100 ? 1 : 0))} ${units[unit]}`;
}

export const bytes = (value) => scaled(value, 1024, ["B", "KiB", "MiB", "GiB", "TiB", "PiB"]);
export const megabytes = (value) => bytes(value * 2 ** 20);
export const megahertz = (value) => scaled(value, 1000, ["MHz", "GHz", "THz"]);

/** As a jobspec would have it, in the largest unit that loses nothing. */
export function duration(ns) {
  const units = { h: 3600e9, m: 60e9, s: 1e9, ms: 1e6, ns: 1 };
  const unit = ns ? Object.keys(units).find((name) => ns % units[name] === 0) : "s";
  return `${ns / units[unit]}${unit}`;
}

/** The API gives a time as nanoseconds or as text, and "never" as 0 or the year 1. */
export function toDate(time) {
  const date = new Date(typeof time === "number" ? time / 1e6 : (time ?? 0));
  return date.getTime() > 0 ? date : null;
}

export function relative(date) {
  const seconds = (Date.now() - date.getTime()) / 1000;
  const [size, unit] =
    [
      [86400, "d"],
      [3600, "h"],
      [60, "min"],
    ].find(([size]) => Math.abs(seconds) >= size) ?? [];
  if (!unit) return seconds > -5 ? "just now" : "within a minute";
  const span = `${Math.floor(Math.abs(seconds) / size)} ${unit}`;
  return seconds > 0 ? `${span} ago` : `in ${span}`;
}
