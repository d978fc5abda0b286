// The URL is the page's only state: which view, and how it is filtered.
import { store } from "./lib.js";

// These follow a link to another page.
const STICKY = ["cluster", "project", "refresh", "paused"];

const read = () => ({
  path: location.pathname,
  query: Object.fromEntries(new URLSearchParams(location.search)),
});
const route = store(read());
export const useRoute = route.use;

export function withQuery(path, query) {
  const given = Object.entries(query).filter(([, value]) => value != null && value !== false);
  return given.length ? `${path}?${new URLSearchParams(given)}` : path;
}

export function link(path, query = {}) {
  const now = route.get().query;
  return withQuery(path, { ...Object.fromEntries(STICKY.map((name) => [name, now[name]])), ...query });
}

/** This page with some of its query changed. Null removes a name. */
export const here = (changes) => withQuery(route.get().path, { ...route.get().query, ...changes });

export function go(url, { replace = false } = {}) {
  const before = location.pathname;
  history[replace ? "replaceState" : "pushState"](null, "", url);
  route.set(read());
  if (location.pathname !== before) {
    scrollTo(0, 0);
    document.querySelector("main")?.focus({ preventScroll: true });
  }
}

/** A filter has changed, so every list starts at its first page. */
export function refilter(changes, options) {
  const cursors = Object.keys(route.get().query).filter((name) => name.endsWith("page"));
  go(here({ ...Object.fromEntries(cursors.map((name) => [name, null])), ...changes }), options);
}

// For links from a page about one thing, which the header's filters may not cover.
export const UNFILTERED = { cluster: null, project: null };
// `in` is the cluster of the thing shown, which is not the header's filter.
export const poolLink = (cluster, name, more) => link("/pool", { in: cluster, name, ...more });
export const nodeLink = (cluster, node) => link("/node", { in: cluster, node });
export const gpuLink = (cluster, node, id) => link("/gpu", { in: cluster, node, id });
export const incidentLink = (id) => link(`/incidents/${encodeURIComponent(id)}`);
export const workloadLink = ({ cluster, namespace, workload }) =>
  link("/workload", { in: cluster, namespace: namespace ?? "", name: workload ?? "" });

addEventListener("popstate", () => route.set(read()));
addEventListener("click", (event) => {
  const anchor = event.target.closest?.("a[href]");
  const isPlain = !(event.button || event.metaKey || event.ctrlKey || event.shiftKey || event.altKey);
  if (anchor && isPlain && anchor.origin === location.origin && !anchor.target && !anchor.hasAttribute("download")) {
    event.preventDefault();
    go(anchor.href);
  }
});
