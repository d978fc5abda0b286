// The bar on every page: where to go, what to narrow to, and whether what is shown is fresh.
import { html, useEffect, useState } from "../lib.js";
import { go, here, link, useRoute } from "../router.js";
import { clock, health, refresh, send, session, staleness, useApi } from "../data.js";
import { age, capital, moment, timeOfDay } from "../format.js";
import { Select } from "./bits.js";
import { themeChanged } from "./chart.js";

const PAGES = [["/", "Overview"], ["/pool", "Pools"], ["/incidents", "Incidents"], ["/gpus", "GPUs"], ["/cost", "Cost"], ["/capacity", "Capacity"], ["/audit", "Audit"]];
const SECTIONS = { "/gpu": "/gpus", "/workload": "/pool" };
const INTERVALS_S = [5, 10, 15, 30, 60];
const DEFAULT_S = 15;
const PLATFORMS = { kubernetes: "Kubernetes", slurm: "Slurm", servers: "servers" };
// Longer than the longest interval, so a page that is only waiting for its next fetch isn't stale.
const OLD_MS = 100_000;

function useTimer() {
  const { query } = useRoute();
  const everyS = INTERVALS_S.find((each) => `${each}` === query.refresh) ?? DEFAULT_S;
  const paused = query.paused != null;
  useEffect(() => {
    if (paused) return;
    const tick = () => document.hidden || clock.set({ tick: clock.get().tick + 1 });
    const timer = setInterval(tick, everyS * 1000);
    document.addEventListener("visibilitychange", tick);
    return () => {
      clearInterval(timer);
      document.removeEventListener("visibilitychange", tick);
    };
  }, [everyS, paused]);
  return { everyS, paused };
}

function useNow() {
  const [, setNow] = useState();
  useEffect(() => {
    const timer = setInterval(() => setNow(Date.now()), 5000);
    return () => clearInterval(timer);
  }, []);
  return Date.now();
}

function switchTheme() {
  const root = document.documentElement;
  const isDark = root.dataset.theme ? root.dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  root.dataset.theme = isDark ? "light" : "dark";
  themeChanged();
  try {
    localStorage.setItem("theme", root.dataset.theme);
  } catch {
    // It then lasts until the page is closed.
  }
}

const signOut = () => send("DELETE", "/session").then(() => location.reload());

// A pool belongs to one cluster and one project, so choosing another leaves it.
const leavePool = (path) => path === "/pool" && { in: null, name: null };

export function ProjectFilter({ clusters }) {
  const { path, query } = useRoute();
  const own = useApi(path === "/pool" && query.name != null && "/pools", { cluster: query.in, pool: query.name }, { slow: true });
  return html`<${Select} name="project" label="Project" reset=${(name) => name && name !== own.data?.items[0]?.project && leavePool(path)} options=${[
    ["", "All projects"],
    ...[...new Set(clusters.flatMap((each) => each.projects))].sort().map((name) => [name, name]),
  ]} />`;
}

export function Header({ clusters }) {
  const { path, query } = useRoute();
  const { me } = session.use();
  const { goodAt, problem } = health.use();
  const { everyS, paused } = useTimer();
  const isOld = useNow() - (goodAt ?? Infinity) > OLD_MS;
  const shown = clusters.filter(
    (each) =>
      ((query.in ?? query.cluster) ? each.name === (query.in ?? query.cluster) : !each.ended) &&
      (!query.project || each.projects.includes(query.project)),
  );
  const stale = shown.filter((each) => each.stale && each.as_of);
  const isStale = Boolean(problem) || isOld || (stale.length > 0 && stale.length === shown.length);
  useEffect(() => void document.body.classList.toggle("stale", isStale), [isStale]);
  const staleNames = isStale ? [] : stale.map((each) => each.name);
  useEffect(() => staleness.set({ clusters: staleNames }), [JSON.stringify(staleNames)]);
  const state = problem ? "Offline" : paused ? "Paused" : isStale ? "Stale" : "Live";
  const section = SECTIONS[path] ?? `/${path.split("/")[1]}`;

  return html`<header class="top">
      <a class="brand" href=${link("/")}><img src="/static/icon.svg" alt="" width="22" height="22" /><span>Warpvane</span></a>
      <nav aria-label="Pages">
        ${PAGES.map(([to, name]) => html`<a href=${link(to)} aria-current=${section === to ? "page" : null}>${name}</a>`)}
      </nav>
      <div class="controls">
        <${Select} name="cluster" label="Cluster" reset=${(name) => name && name !== query.in && leavePool(path)} options=${[
          ["", "All clusters"],
          ...clusters.map((each) => [each.name, `${each.name} (${each.ended ? "ended" : PLATFORMS[each.platform]})`]),
        ]} />
        <${ProjectFilter} clusters=${clusters} />
      </div>
      <div class="controls pulse">
        <button class="state ${state.toLowerCase()}" title=${paused ? "Resume refreshing" : "Pause refreshing"}
          onClick=${() => (go(here({ paused: paused ? null : 1 }), { replace: true }), paused && refresh())}>
          <span aria-hidden="true">${{ Live: "●", Paused: "❙❙" }[state] ?? "▲"}</span> ${state}
        </button>
        <span class="fetched" title="The last good fetch">${timeOfDay(goodAt)}</span>
        <select aria-label="Refresh interval" value=${everyS} onChange=${(event) => go(here({ refresh: event.target.value }), { replace: true })}>
          ${INTERVALS_S.map((each) => html`<option value=${each}>${each} s</option>`)}
        </select>
        <button class="quiet" aria-label="Refresh now" title="Refresh now" onClick=${refresh}>↻</button>
        <button class="quiet" aria-label="Switch between light and dark" title="Light or dark" onClick=${switchTheme}>◐</button>
        ${me.can_sign_out && html`<button class="quiet" title="${me.name}, ${me.role}" onClick=${signOut}>Sign out</button>`}
      </div>
    </header>
    <div role="status">
      ${me.simulated && html`<p class="banner">This fleet is simulated. The pipeline, the store and these pages are the real ones.</p>`}
      ${problem && html`<p class="banner alarm">▲ ${capital(problem)}. ${goodAt && `What you see is from ${timeOfDay(goodAt)}.`}</p>`}
      ${!problem && isOld && html`<p class="banner alarm">▲ What you see was fetched at ${timeOfDay(goodAt)}.</p>`}
      ${!problem && stale.length > 0 &&
      html`<p class="banner alarm">
        ▲ Stale: ${stale.slice(0, 4).map((each) => `${each.name} is shown as of ${moment(each.as_of)} (${age(each.as_of)} ago)`).join("; ")}${
          stale.length > 4 && `; and ${stale.length - 4} more`}. <code>warpvane status</code> says what has stopped.
      </p>`}
    </div>`;
}
