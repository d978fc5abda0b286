// Polls /api/v1, and tracks when each fetch last worked.
import { store, useEffect, useRef, useState } from "./lib.js";
import { useRoute, withQuery } from "./router.js";

const TIMEOUT_MS = 30_000;
const SLOW_MS = 60_000;
// Longer than the longest interval, so a page that is only waiting for its next fetch isn't old.
const OLD_MS = 100_000;

// `tick` counts the timer's refreshes, and `asked` those that someone asked for.
export const clock = store({ tick: 0, asked: 0 });
// A fetch is {at, slow, problem}, for each component on the page: when its data came, and any outage since.
export const health = store({ fetches: [] });
// `asOf` has the time of each stale cluster's newest data. `clusters` are those to grey among fresh ones.
export const staleness = store({ clusters: [], asOf: new Map() });
// The sentences that say why the page may be wrong or old. A dialog hides the header's, so it repeats them.
export const alarms = store({ sentences: [] });
export const session = store({ me: null, signedOut: false });
export const refresh = () => clock.set({ asked: clock.get().asked + 1 });

export const apiUrl = (path, query = {}) => withQuery(`/api/v1${path}`, query);

// A cookie also goes to this host's other ports, and storage doesn't. So a change takes this key as well.
const KEY = (() => {
  const fresh = crypto.getRandomValues(new Uint32Array(6)).join("-");
  try {
    localStorage.sessionKey ??= fresh;
    return localStorage.sessionKey;
  } catch {
    return fresh;
  }
})();

async function request(url, options = {}) {
  const headers = { ...options.headers, "x-warpvane-key": KEY };
  let response, body;
  try {
    // A sign-in proxy whose session has ended redirects to another site, where we may not follow.
    response = await fetch(url, { ...options, headers, redirect: "manual", signal: AbortSignal.timeout(TIMEOUT_MS) });
    body = await response.json().catch(() => null);
  } catch {
    throw Object.assign(new Error("the server can't be reached"), { isOutage: true });
  }
  if (response.ok && body) return body;
  // A wrong token or a used link doesn't end the session that there is.
  const isSigningIn = options.method === "POST" && url === apiUrl("/session");
  if (response.status === 401 && !isSigningIn) session.set({ signedOut: body?.detail ?? true });
  const cause =
    response.type === "opaqueredirect"
      ? "your session has ended; reload the page"
      : (body?.detail ?? `the server answered ${response.status}`);
  throw Object.assign(new Error(cause), { isOutage: response.status < 400 || response.status >= 500 });
}

export const get = (path, query) => request(apiUrl(path, query));

export async function send(method, path, body) {
  const json = body && { headers: { "content-type": "application/json" }, body: JSON.stringify(body) };
  const answer = await request(apiUrl(path), { method, ...json });
  refresh();
  return answer;
}

const fetches = new Map();

function report(who, fetch) {
  fetch ? fetches.set(who, fetch) : fetches.delete(who);
  health.set({ fetches: [...fetches.values()] });
}

/** The page is as old as its oldest part, and live only while no part is failing. */
export function freshness() {
  const [all, now] = [health.get().fetches, Date.now()];
  const isOnSchedule = ({ at, slow, problem }) => slow && !problem && now - at < SLOW_MS + OLD_MS;
  const times = all.filter((each) => each.at && !isOnSchedule(each)).map((each) => each.at);
  const fetchedAt = times.length ? Math.min(...times) : null;
  return { fetchedAt, isOld: now - (fetchedAt ?? now) > OLD_MS, problem: all.find((each) => each.problem)?.problem };
}

/**
 * Keeps the last good data through an outage. A `slow` list is fetched at most once a minute.
 * A change of `view` fetches anew, for a caller that outlives the page.
 */
export function useApi(path, query = {}, { slow = false, view } = {}) {
  const url = path && apiUrl(path, query);
  const { tick, asked } = clock.use();
  const [state, setState] = useState({});
  const own = useRef({ serial: 0 }).current;

  useEffect(() => {
    const isRoutine = own.url === url && own.asked === asked && own.view === view;
    const isRecent = slow && !state.error && Date.now() - own.beganAt < SLOW_MS;
    if (isRoutine && (own.busy || isRecent)) return;
    const serial = ++own.serial;
    Object.assign(own, { url, asked, view, busy: true, beganAt: Date.now() });
    if (!url) return report(own, null);
    const settle = (data, error) => {
      if (serial !== own.serial) return;
      own.busy = false;
      // What was fetched under another filter must not pass for this one's.
      setState((old) => ({ url, error, data: data ?? (error.isOutage && old.url === url ? old.data : undefined) }));
      const kept = fetches.get(own)?.url === url ? fetches.get(own).at : null;
      if (!error) report(own, { url, slow, at: Date.now() });
      else report(own, error.isOutage && { url, slow, at: kept, problem: error.message });
    };
    request(url).then(settle, (error) => settle(undefined, error));
  }, [url, tick, asked, view]);

  useEffect(
    () => () => {
      own.serial++;
      report(own, null);
    },
    [],
  );
  return { ...state, loading: state.url !== url };
}

/** As `useApi`, narrowed by the header's cluster and project. */
export function useFiltered(path, query, options) {
  const { cluster, project } = useRoute().query;
  return useApi(path, { cluster, project, ...query }, options);
}
