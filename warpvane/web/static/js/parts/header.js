// The bar on every page: where to go, what to narrow to, and whether what is shown is fresh.
import { html, useEffect, useLayoutEffect, useState } from "../lib.js";
import { go, here, link, useRoute } from "../router.js";
import { alarms, clock, freshness, health, refresh, session, staleness, useApi } from "../data.js";
import { age, capital, moment, timeOfDay } from "../format.js";
import { Account } from "./account.js";
import { Alarms, Select } from "./widgets.js";
import { themeChanged } from "./chart.js";

const PAGES = [["/", "Overview"], ["/pool", "Pools"], ["/incidents", "Incidents"], ["/nodes", "Nodes"], ["/gpus", "GPUs"], ["/cost", "Cost"], ["/goodput", "Goodput"], ["/capacity", "Capacity"], ["/report", "Report"], ["/audit", "Audit"]];
const SECTIONS = { "/node": "/nodes", "/gpu": "/gpus", "/workload": "/pool" };
// These stay current when clusters go quiet, which is when someone is paged to read them.
const RECORDS = ["/incidents", "/report", "/audit"];
const INTERVALS_S = [5, 10, 15, 30, 60];
const DEFAULT_S = 15;
const PLATFORMS = { kubernetes: "Kubernetes", slurm: "Slurm", servers: "servers" };
const STALE_NAMED = 4;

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

/** A page that nothing redraws still grows old. */
function useFreshness() {
  const [, setNow] = useState();
  health.use();
  useEffect(() => {
    const timer = setInterval(() => setNow(Date.now()), 5000);
    return () => clearInterval(timer);
  }, []);
  return freshness();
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

/** Why a page would be empty for a reason other than a healthy fleet. */
function emptiness(clusters, me, { cluster, project }) {
  const withGpus = clusters.flatMap((each) => each.projects);
  const lacking = (project ? [project] : (me.projects ?? [])).filter((name) => !withGpus.includes(name));
  if (cluster && !clusters.some((each) => each.name === cluster)) {
    return { isTotal: true, text: `You can see no cluster named “${cluster}”, so an empty list doesn't mean that all is well.` };
  }
  if (!lacking.length) return null;
  const names = lacking.map((name) => `“${name}”`).join(" or ");
  const isTotal = Boolean(project) || lacking.length === me.projects.length;
  return { isTotal, text: `You can see no GPUs in project ${names}, so an empty list doesn't mean that all is well. Check the project's name and its pools in billing.pools.` };
}

const since = (time) => `${moment(time)} (${age(time, Date.now())} ago)`;

function whyOld({ fetchedAt, isOld, problem }, paused) {
  if (problem) return `${capital(problem)}.${fetchedAt ? ` What you see is from ${since(fetchedAt)}.` : ""}`;
  return isOld && `What you see was fetched at ${since(fetchedAt)}.${paused ? " Refreshing is paused." : ""}`;
}

function whichStale(stale) {
  const named = stale.slice(0, STALE_NAMED).map((each) => `${each.name} is shown as of ${since(each.as_of)}`);
  if (stale.length > STALE_NAMED) named.push(`and ${stale.length - STALE_NAMED} more`);
  return stale.length > 0 && `Stale: ${named.join("; ")}. \`warpvane status\` says what has stopped.`;
}

function State({ problem, paused, warning }) {
  const state = problem ? "Offline" : paused ? "Paused" : (warning ?? "Live");
  // Whoever clicks on an outage wants it over, so that never pauses.
  const pauses = !problem && !paused;
  function onClick() {
    go(here({ paused: pauses ? 1 : null }), { replace: true });
    if (!pauses) refresh();
  }
  return html`<button class="state ${{ Live: "live", Paused: "paused" }[state] ?? ""}" title=${problem ? "Try again now" : paused ? "Resume refreshing" : "Pause refreshing"} onClick=${onClick}>
    <span aria-hidden="true">${{ Live: "●", Paused: "❙❙" }[state] ?? "▲"}</span> ${state}${problem && paused && ", paused"}
  </button>`;
}

/** `clusters` is undefined until they are known. */
export function Header({ clusters: known }) {
  const { path, query } = useRoute();
  const { me } = session.use();
  const { fetchedAt, isOld, problem } = useFreshness();
  const { everyS, paused } = useTimer();
  const clusters = known ?? [];
  const shown = clusters.filter(
    (each) =>
      ((query.in ?? query.cluster) ? each.name === (query.in ?? query.cluster) : !each.ended) &&
      (!query.project || each.projects.includes(query.project)),
  );
  const stale = shown.filter((each) => each.stale && each.as_of);
  const section = SECTIONS[path] ?? `/${path.split("/")[1]}`;
  const isStale = Boolean(problem) || isOld || (stale.length > 0 && stale.length === shown.length);
  const isGrey = RECORDS.includes(section) ? Boolean(problem) || isOld : isStale;
  useLayoutEffect(() => void document.body.classList.toggle("stale", isGrey), [isGrey]);
  const asOf = clusters.filter((each) => each.stale && each.as_of).map((each) => [each.name, each.as_of]);
  const staleNames = isStale ? [] : stale.map((each) => each.name);
  useLayoutEffect(() => staleness.set({ clusters: staleNames, asOf: new Map(asOf) }), [JSON.stringify([staleNames, asOf])]);
  const empty = known && emptiness(known, me, query);
  const sentences = [whyOld({ fetchedAt, isOld, problem }, paused), empty?.text, whichStale(stale)].filter(Boolean);
  useLayoutEffect(() => alarms.set({ sentences }), [JSON.stringify(sentences)]);

  return html`<header class="top">
      <a class="brand" href=${link("/")}><img src="/static/icon.svg" alt="" width="22" height="22" /><span>Warpvane</span></a>
      <nav aria-label="Pages">
        ${PAGES.map(([to, name]) => html`<a href=${link(to)} aria-current=${section === to ? "page" : null}>${name}</a>`)}
      </nav>
      <div class="controls filters">
        <${Select} name="cluster" label="Cluster" reset=${(name) => name && name !== query.in && leavePool(path)} options=${[
          ["", "All clusters"],
          ...clusters.map((each) => [each.name, `${each.name} (${each.ended ? "ended" : PLATFORMS[each.platform]})`]),
        ]} />
        <${ProjectFilter} clusters=${clusters} />
      </div>
      <div class="controls pulse">
        <${State} problem=${problem} paused=${paused} warning=${isStale ? "Stale" : empty?.isTotal ? "No GPUs" : null} />
        <span class="fetched" title="When the oldest part of this page was fetched">${timeOfDay(fetchedAt)}</span>
        <select aria-label="Refresh interval" value=${everyS} onChange=${(event) => go(here({ refresh: event.target.value }), { replace: true })}>
          ${INTERVALS_S.map((each) => html`<option value=${each}>${each} s</option>`)}
        </select>
        <button class="quiet" aria-label="Refresh now" title="Refresh now" onClick=${refresh}>↻</button>
        <button class="quiet" aria-label="Switch between light and dark" title="Light or dark" onClick=${switchTheme}>◐</button>
      </div>
      <${Account} />
    </header>
    <div role="status">
      ${me.simulated && html`<p class="banner">This fleet is simulated. The pipeline, the store and these pages are the real ones.</p>`}
      <${Alarms} />
    </div>`;
}
