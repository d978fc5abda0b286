// Fetching from /api/v1, again and again, and knowing when that last worked.
import { store, useEffect, useRef, useState } from "./lib.js";
import { useRoute, withQuery } from "./router.js";

const TIMEOUT_MS = 30_000;

// `tick` counts the timer's refreshes, and `asked` those that someone asked for.
export const clock = store({ tick: 0, asked: 0 });
export const health = store({ goodAt: null, problem: null });
export const staleness = store({ clusters: [] });
export const session = store({ me: null, signedOut: false });
export const refresh = () => clock.set({ asked: clock.get().asked + 1 });

export const apiUrl = (path, query = {}) => withQuery(`/api/v1${path}`, query);

async function request(url, options = {}) {
  let response, body;
  try {
    // A sign-in proxy whose session has ended redirects to another site, where we may not follow.
    response = await fetch(url, { ...options, redirect: "manual", signal: AbortSignal.timeout(TIMEOUT_MS) });
    body = await response.json().catch(() => null);
  } catch {
    throw Object.assign(new Error("the server can't be reached"), { isOutage: true });
  }
  if (response.ok && body) return body;
  if (response.status === 401) session.set({ signedOut: body?.detail ?? true });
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

// By the component that met it. The page is live only while none of them is failing.
const outages = new Map();

function report(who, error, succeeded) {
  error?.isOutage ? outages.set(who, error.message) : outages.delete(who);
  const [problem = null] = outages.values();
  health.set({ problem, ...(succeeded && !problem && { goodAt: Date.now() }) });
}

/** Keeps the last good data through an outage. A `slow` list is fetched at most once a minute. */
export function useApi(path, query = {}, { slow = false } = {}) {
  const url = path && apiUrl(path, query);
  const { tick, asked } = clock.use();
  const [state, setState] = useState({});
  const own = useRef({ serial: 0 }).current;

  useEffect(() => {
    const isRoutine = own.url === url && own.asked === asked;
    const isRecent = slow && !state.error && Date.now() - own.beganAt < 60_000;
    if (!url || (isRoutine && (own.busy || isRecent))) return;
    const serial = ++own.serial;
    Object.assign(own, { url, asked, busy: true, beganAt: Date.now() });
    const settle = (data, error) => {
      if (serial !== own.serial) return;
      own.busy = false;
      // What was fetched under another filter must not pass for this one's.
      setState((old) => ({ url, error, data: data ?? (error.isOutage && old.url === url ? old.data : undefined) }));
      report(own, error, !error);
    };
    request(url).then(settle, (error) => settle(undefined, error));
  }, [url, tick, asked]);

  useEffect(
    () => () => {
      own.serial++;
      report(own, null, false);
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
