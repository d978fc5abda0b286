// Numbers, times and names as people read them. A dash is unknown, and never zero.
import { freshness, session, staleness } from "./data.js";

export const UNKNOWN = "–";
const known = (format) => (value, ...more) => (value == null ? UNKNOWN : format(value, ...more));
const formats = new Map();

function formatter(options) {
  const key = JSON.stringify(options);
  if (!formats.has(key)) formats.set(key, new Intl.NumberFormat("en-US", options));
  return formats.get(key);
}

export const number = known((value, digits = 0) => formatter({ maximumFractionDigits: digits }).format(value));
export const percent = known((value) => `${number(value)}%`);
export const gib = known((mib) => `${number(mib / 1024, mib < 102_400 ? 1 : 0)} GiB`);
export const measure = known((value, unit, digits) => `${number(value, digits)} ${unit}`);
export const money = known((value, currency = session.get().me?.currency ?? "USD", digits = 2) =>
  formatter({ style: "currency", currency, minimumFractionDigits: digits, maximumFractionDigits: digits }).format(value),
);
export const hourly = known((value, currency) => `${money(value, currency)}/h`);
/** A price keeps every digit that it was set with. */
export const price = known((value, currency) => money(value, currency, Math.max(value.toFixed(6).replace(/0+$/, "").split(".")[1].length, 2)));
/** Amounts that don't add up, as an object by currency. */
export const moneys = (amounts, format = money) => Object.entries(amounts).map(([currency, value]) => format(value, currency)).join(" and ");
/** All that a pool has been charged. */
export const booked = (cost, format) => moneys({ [cost.currency]: cost.total_usd, ...cost.other_currencies }, format);
export const month = (key) => new Date(`${key}-01T00:00Z`).toLocaleDateString("en-GB", { month: "long", year: "numeric", timeZone: "UTC" });
export const counted = (count, noun) => `${number(count, 2)} ${noun}${count === 1 ? "" : "s"}`;

export const duration = known((seconds) => {
  const minutes = Math.floor(Math.max(seconds, 0) / 60);
  if (!minutes) return `${Math.max(Math.round(seconds), 0)} s`;
  if (minutes < 60) return `${minutes} min`;
  if (minutes >= 48 * 60) return `${Math.round(minutes / 1440)} days`;
  return `${Math.floor(minutes / 60)} h${minutes % 60 ? ` ${minutes % 60} min` : ""}`;
});

/** An age stops growing when its data stops: on a page that is no longer fetched, or in a stale cluster. */
export const age = known((time, until) => {
  const { isOld, fetchedAt } = freshness();
  return duration((new Date(until ?? (isOld ? fetchedAt : Date.now())) - new Date(time)) / 1000);
});
export const ageIn = (cluster, time) => age(time, staleness.get().asOf.get(cluster));

/** As in "UTC+2", at that time of the year. With no `timeZone`, the browser's. */
export function zone(time, timeZone) {
  const offset = new Date(time).toLocaleTimeString("en-GB", { timeZone, timeZoneName: "shortOffset" }).split(" ").at(-1);
  return offset.replace("GMT", "UTC").replace(/\+0$/, "");
}

const CLOCK = { hour: "2-digit", minute: "2-digit", hourCycle: "h23" };
export const timeOfDay = known((time) => `${new Date(time).toLocaleTimeString("en-GB", { ...CLOCK, second: "2-digit" })} ${zone(time)}`);
export const minute = (time, timeZone) => new Date(time).toLocaleTimeString("en-GB", { ...CLOCK, timeZone });
export const day = known((time, timeZone) => {
  const date = new Date(time);
  const year = date.getFullYear() === new Date().getFullYear() ? undefined : "numeric";
  return date.toLocaleDateString("en-GB", { day: "numeric", month: "short", year, timeZone });
});
/** In the browser's zone, which it names. A caller that gives `timeZone` names that zone itself. */
export const moment = known((time, timeZone) => `${day(time, timeZone)}, ${minute(time, timeZone)}${timeZone ? "" : ` ${zone(time)}`}`);

const SPELLINGS = { gpu: "GPU", gpus: "GPUs", xid: "Xid", sm: "SM", pcie: "PCIe", nvlink: "NVLink", dram: "DRAM", oom: "OOM", ecc: "ECC" };
export const words = (key) => key.replace(/[^_-]+/g, (word) => SPELLINGS[word] ?? word).replace(/[_-]/g, " ");
export const capital = (text) => text.charAt(0).toUpperCase() + text.slice(1);
export const title = (key) => capital(words(key));
export const incidentTitle = ({ kind, cause }) => (kind === "rule" && cause ? `Rule ${cause}` : title(kind));

export const model = (name) => name?.replace(/^(NVIDIA|Tesla|AMD Instinct)[ -]/, "") || "Unknown model";
/** A domain's name is a UUID and a clique's number. */
export const domain = (name) => name.replace(/^([0-9a-f]{8})-[0-9a-f-]{27}/, "$1");
export const poolName = (name) => name || "(no pool)";
export const job = ({ namespace, workload }) => (workload ? (namespace ? `${namespace}/${workload}` : workload) : "(unnamed)");
export const BASES = { sm_activity: "SM activity", utilization: "Plain utilisation" };
const UNIT_KINDS = { full: "Full GPU", mig: "MIG slice", time_sliced: "Time slice" };
/** The profile of an AMD GPU's partition is its compute mode, such as cpx. */
export const unitKind = ({ kind, profile }) => (/^.px$/.test(profile) ? "Partition" : UNIT_KINDS[kind]);

/** Why work waits, in the words that `warpvane capacity` uses too. */
export const cause = (key) => session.get().me.waiting_causes[key];

export const resourceName = (name) => name.replace(/^[^/]*\//, "").replace(/^gpu/, "GPU").replace(/^mig-/, "MIG ");
export const requests = (wanted) =>
  Object.entries(wanted).map(([name, count]) => `${number(count, 2)} × ${resourceName(name)}`).join(", ");

const UNITS = { _mib_per_hour: "MiB/h", _mib_s: "MiB/s", _mib: "MiB", _mhz: "MHz", _pct: "%", _w: "W", _j: "J", _c: "°C", _s: "s" };
/** A metric's key carries its unit. */
export function metric(key) {
  const suffix = Object.keys(UNITS).find((each) => key.endsWith(each));
  const name = title(suffix ? key.slice(0, -suffix.length) : key).replace(/([uU])tilization/, "$1tilisation");
  return { name, unit: UNITS[suffix] ?? "" };
}

export function figure(value, unit) {
  if (unit === "s") return duration(value);
  if (unit === "MiB") return gib(value);
  return unit === "%" ? percent(value) : measure(value, unit, Math.abs(value) < 100 ? 2 : 0).trim();
}
