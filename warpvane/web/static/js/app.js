// Finds out who the user is, and draws the page that the URL names.
import { html, render, useEffect, useErrorBoundary, useState } from "./lib.js";
import { useRoute } from "./router.js";
import { get, session, staleness, useApi } from "./data.js";
import { useSignInLink } from "./parts/account.js";
import { Problem } from "./parts/widgets.js";
import { Header } from "./parts/header.js";
import { Tooltip } from "./parts/topology.js";
import { Audit } from "./pages/audit.js";
import { Capacity } from "./pages/capacity.js";
import { Cost } from "./pages/cost.js";
import { Goodput } from "./pages/goodput.js";
import { Gpu } from "./pages/gpu.js";
import { Gpus } from "./pages/gpus.js";
import { Incident } from "./pages/incident.js";
import { Incidents } from "./pages/incidents.js";
import { Node } from "./pages/node.js";
import { Nodes } from "./pages/nodes.js";
import { Overview } from "./pages/overview.js";
import { Pool } from "./pages/pool.js";
import { Report } from "./pages/report.js";
import { SignIn } from "./pages/sign_in.js";
import { Workload } from "./pages/workload.js";

const PAGES = { "": Overview, pool: Pool, incidents: Incidents, nodes: Nodes, node: Node, gpus: Gpus, gpu: Gpu, workload: Workload, cost: Cost, goodput: Goodput, capacity: Capacity, report: Report, audit: Audit };
const RETRY_MS = 5000;

/** One page's fault must not take the header, and so the way out, with it. */
function Guarded({ children }) {
  const [error] = useErrorBoundary((fault) => console.error(fault));
  return error ? html`<${Problem} error=${new Error(`this page could not be drawn: ${error.message}`)} />` : children;
}

function Dashboard() {
  const { path, query } = useRoute();
  // Another page or filter is fetched even while paused, and so must be what says which clusters are stale.
  const view = JSON.stringify([path, query.cluster, query.project, query.in]);
  const clusters = useApi("/clusters", { limit: 1000 }, { view }).data?.items;
  // A session may end, or begin in another tab.
  const { data: me } = useApi("/session", {}, { view });
  useEffect(() => void (me && session.set({ me })), [JSON.stringify(me)]);
  // Ages in a stale cluster stop, so the page is drawn again when one turns stale.
  staleness.use();
  const [, section, id] = path.split("/");
  const Page = id ? Incident : PAGES[section];
  // A page about one thing starts anew for the next, so it never shows the last one's data.
  const key = ["node", "gpu", "workload"].includes(section) ? JSON.stringify([path, query.in, query.node, query.id, query.namespace, query.name]) : path;
  return html`<button class="skip" onClick=${() => document.querySelector("main").focus()}>Skip to the content</button>
    <${Header} clusters=${clusters} />
    <main tabindex="-1"><${Guarded} key=${key}><${Page} id=${id} clusters=${clusters ?? []} /><//></main>
    <${Tooltip} />`;
}

function App() {
  const { me, signedOut } = session.use();
  const [error, setError] = useState();
  const isSigningIn = useSignInLink();
  useEffect(() => {
    if (isSigningIn || (error && !error.isOutage)) return;
    const timer = setTimeout(() => get("/session").then((found) => session.set({ me: found }), setError), error ? RETRY_MS : 0);
    return () => clearTimeout(timer);
  }, [error, isSigningIn]);
  if (signedOut) return html`<${SignIn} why=${signedOut} />`;
  return me ? html`<${Dashboard} />` : html`<main><${Problem} error=${error} /></main>`;
}

render(html`<${App} />`, document.getElementById("app"));
