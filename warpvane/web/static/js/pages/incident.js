// One incident: what happened, the evidence, what it costs and what to do.
import { html, useState } from "../lib.js";
import { UNFILTERED, gpuLink, incidentLink, link, nodeLink, poolLink, workloadLink } from "../router.js";
import { session, useApi } from "../data.js";
import * as say from "../format.js";
import { Command, Empty, Facts, Heading, Loaded, Panel, Prose, Severity, Tag, Time } from "../parts/widgets.js";
import { Chart, inUnit } from "../parts/chart.js";
import { HandlingButtons } from "../parts/handling.js";
import { Status, incidentColumns, isSymptom } from "../parts/incident_list.js";
import { OwnLessons } from "../parts/lessons.js";
import { Conditions, EndSilence, isPlanned } from "../parts/silences.js";
import { Table } from "../parts/table.js";

const HANDLED = { acknowledged: "Acknowledged", resolved: "Resolved", false_positive: "Marked a false positive" };
const DELIVERIES = { sent: "sent to", pending: "waiting for", refused: "refused by", folded: "in a summary for", dropped: "dropped for" };
const GPUS_LISTED = 16;
const MEMBERS_LISTED = 50;
const seconds = (time) => time && new Date(time) / 1000;
const keyed = (pairs) => Object.entries(pairs).map(([key, value]) => [say.metric(key).name, typeof value === "string" ? value : say.figure(value, say.metric(key).unit)]);

/** Series with one unit and one step share a chart, so that a GPU is seen against its reference. */
function Evidence({ incident }) {
  const panels = new Map();
  for (const each of incident.evidence) {
    const key = `${each.unit} ${each.step_s} ${each.until} ${each.values.length}`;
    panels.set(key, [...(panels.get(key) ?? []), each]);
  }
  return html`<div class="charts">
    ${[...panels.values()].map((series) => {
      const [{ unit, until, step_s: stepS, values }] = series;
      const times = values.map((_, n) => seconds(until) - stepS * (values.length - 1 - n));
      return html`<${Chart} title="${say.capital(series[0].name)}${unit && `, ${unit === "MiB" ? "GiB" : unit}`}" times=${times} series=${series} ...${inUnit(unit)}
        height=${190} shaded=${[seconds(incident.started_at), seconds(incident.resolved_at)]} />`;
    })}
  </div>`;
}

export const XID_COLUMNS = [
  ["Code", (xid) => html`<b>${xid.kind === "sxid" ? "SXid" : "Xid"} ${xid.code}</b>${xid.injected && " (injected)"}`],
  ["First seen", (xid) => html`<${Time} at=${xid.first_at} />`],
  ["Lines", (xid) => say.number(xid.count), "number"],
  ["Process", (xid) => xid.process ?? xid.pid],
  ["Text", (xid) => html`<code>${xid.text}</code>`, "wide"],
];

function Blamed({ cluster, gpus }) {
  const shown = gpus.slice(0, GPUS_LISTED).map((gpu) => {
    const name = `${gpu.node} GPU ${gpu.index ?? gpu.pci ?? "?"}`;
    const id = gpu.uuid ?? gpu.index;
    return html`<li>${id == null ? name : html`<a href=${gpuLink(cluster, gpu.node, id)}>${name}</a>`}</li>`;
  });
  const more = gpus.length - GPUS_LISTED;
  return html`<ul>${shown}${more > 0 && html`<li>and ${more} more</li>`}</ul>`;
}

/** Each GPU's own cause, figures and remedy. Symptoms have a panel of their own. */
function Faults({ incident }) {
  const faults = incident.faults.filter((each) => each.link !== "symptom");
  if (faults.length < 2) return null;
  // The end of an incident ends its faults too, whatever became of them.
  const hasHealed = (fault) => (incident.resolution ?? "recovered") === "recovered" || fault.resolved_at !== incident.resolved_at;
  const cause = (fault) => say.title(fault.cause ?? fault.kind);
  return html`<${Panel} title="Faults">
    <${Table} rows=${faults} columns=${[
      ["Where", (fault) => (fault.gpus.length ? html`<${Blamed} cluster=${incident.cluster} gpus=${fault.gpus} />` : (fault.node ?? say.job(fault)))],
      [
        "Cause and remedy",
        (fault) => html`${fault.link ? html`<a class="name" href=${incidentLink(fault.incident_id)}>${cause(fault)}</a>` : html`<b>${cause(fault)}</b>`}
          ${fault.summary && html`<p><${Prose} text=${fault.summary} /></p>`}
          <p><${Prose} text=${fault.action} /></p>
          <p class="muted">${keyed(fault.facts).map((pair) => pair.join(" ")).join(", ")}</p>`,
        "wide",
      ],
      ["Since", (fault) => html`<${Time} at=${fault.started_at} />`],
      ["State", (fault) => (fault.resolved_at ? html`<${Tag}>${hasHealed(fault) ? "Recovered" : "Ended"}<//>` : html`<${Severity} of=${fault.severity} />`)],
    ]} />
  <//>`;
}

const Pods = ({ of: { pods, pod_count: count = 0 } }) =>
  html`<ul>${pods.map((pod) => html`<li>${pod}</li>`)}${count > pods.length && html`<li>and ${say.number(count - pods.length)} more</li>`}</ul>`;

/** Left out where it would only repeat the incident's own workload. */
const Affected = ({ incident: { affected, cluster, run } }) =>
  affected.some((each) => each.run !== run) &&
  html`<${Panel} title="Work that it hit">
    <${Table} rows=${affected} columns=${[
      ["Workload", (work) => work.workload && html`<a href=${workloadLink({ cluster, ...work })}>${say.job(work)}</a>`],
      ["User", (work) => work.user],
      ["Team", (work) => work.team],
      ["Pods or job", (work) => work.slurm_job ?? html`<${Pods} of=${work} />`, "wide"],
    ]} />
  <//>`;

const Recurrence = ({ incident }) =>
  incident.occurrences > 1 &&
  html`<p>It has come ${say.number(incident.occurrences)} times since ${say.moment(incident.started_at)}.
    ${incident.cleared_at && !incident.resolved_at && ` It has been away since ${say.moment(incident.cleared_at)}, and stays open in case it returns.`}</p>`;

function Step({ what, causeId }) {
  const [, kind, id] = what.match(/^(\w+) opened, as ([0-9a-f]+)$/) ?? [];
  if (id) return html`<a href=${incidentLink(id)}>${say.title(kind)}</a> opened`;
  const [, cause] = what.match(/^put under ([0-9a-f]+)$/) ?? [];
  if (!cause) return say.capital(what);
  // Another project's alert would not open.
  const opens = cause === causeId || !session.get().me.projects;
  return opens ? html`Put under <a href=${incidentLink(cause)}>another alert</a>` : "Put under another alert";
}

const Timeline = ({ steps, causeId }) =>
  html`<ol class="timeline">
    ${steps.map(
      (step) => html`<li>
        <${Time} at=${step.at} />
        <p><${Step} what=${step.what} causeId=${causeId} /></p>
        ${Object.entries(step.deliveries).map(([channel, state]) => html`<p class="muted">${say.capital(DELIVERIES[state] ?? state)} ${channel}</p>`)}
      </li>`,
    )}
  </ol>`;

/** Who has acknowledged the incident, and what silences it. */
function Notes({ detail }) {
  const { incident: { handling, muted, resolved_at: resolvedAt } } = detail;
  const [ending, setEnding] = useState(null);
  const silences = resolvedAt ? [] : detail.silences.filter((each) => new Date(each.ends_at) > Date.now());
  return html`${handling && html`<p class="note">${HANDLED[handling.action]} by <b>${handling.by}</b>, <${Time} at=${handling.at} />${handling.note && `: ${handling.note}`}</p>`}
    ${muted && html`<p class="note">It pages nobody, as ${muted}.</p>`}
    ${silences.map(
      (each) => html`<p class="note silence">
        <span>
          ${isPlanned(each) ? `To be silenced from ${say.moment(each.starts_at)}` : "Silenced"} until ${say.moment(each.ends_at)} by ${each.created_by || "an operator"}${each.reason && `: ${each.reason}`}
          <span class="muted">Silence ${each.id}, of <${Conditions} of=${each.matcher} /></span>
        </span>
        ${detail.may_end_silences.includes(each.id) && html`<button onClick=${() => setEnding(each)}>End silence</button>`}
      </p>`,
    )}
    ${detail.partly_silenced && html`<p class="note">The alert is still sent, because it has other faults that no silence matches.</p>`}
    ${ending && html`<${EndSilence} silence=${ending} onClose=${() => setEnding(null)} />`}`;
}

const Members = ({ title, rows }) =>
  rows.length > 0 &&
  html`<${Panel} title=${title} tools=${rows.length > MEMBERS_LISTED && html`<span class="muted">The first ${MEMBERS_LISTED} of ${say.number(rows.length)}</span>`}>
    <${Table} rows=${rows.slice(0, MEMBERS_LISTED)} columns=${incidentColumns(true)} />
  <//>`;

function Detail({ detail }) {
  const { incident, cause, symptoms } = detail;
  const [outcome, setOutcome] = useState("");
  const isOpen = !incident.resolved_at;
  const status = { ...incident, silenced_until: detail.silenced_until, partly_silenced: detail.partly_silenced };
  return html`<${Heading} title=${say.incidentTitle(incident)} lead=${html`<${Severity} of=${incident.severity} /> <${Status} of=${status} /> <code>${incident.id}</code>`}>
      <${HandlingButtons} detail=${detail} onDone=${setOutcome} />
    <//>
    ${outcome && html`<p class="done outcome" role="status">✓ ${outcome}</p>`}
    <div class="split incident">
      <div class="stack">
        <section class="panel verdict ${incident.severity}">
          <p class="statement"><${Prose} text=${incident.summary} /></p>
          ${cause && html`<p>${isSymptom(incident) ? "This is a symptom of" : "The same fault elsewhere was alerted as"} <a href=${incidentLink(cause.id)}>${say.title(cause.kind)}</a>: <${Prose} text=${cause.summary} /></p>`}
          <${Recurrence} incident=${incident} />
          <${Notes} detail=${detail} />
          <h2>What to do</h2>
          <p><${Prose} text=${incident.action} /> <a href=${detail.docs_url} target="_blank" rel="noreferrer">Runbook ↗</a></p>
          <p class="muted">Run first${detail.command_node && `, on ${detail.command_node}`}:</p>
          <${Command} text=${detail.command} />
        </section>
        ${(incident.quieted_by || incident.resolution === "false_positive") && html`<${OwnLessons} incident=${incident} />`}
        <${Faults} incident=${incident} />
        <${Affected} incident=${incident} />
        <${Panel} title="Evidence">
          ${incident.reference && html`<p class="muted">Compared with ${incident.reference.replace(/\.$/, "")}.${incident.evidence.length > 0 && " The shaded period is the trouble."}</p>`}
          <${Evidence} incident=${incident} />
          ${incident.xids.length > 0 && html`<${Table} rows=${incident.xids} columns=${XID_COLUMNS.toSpliced(1, 0, ["Device", ({ device }) => html`<div class="place">${device.node} ${device.index == null ? device.pci : `GPU ${device.index}`}</div>`])} />`}
          <${Facts} class="across" rows=${keyed(incident.facts)} />
          ${!incident.evidence.length && !incident.xids.length && !Object.keys(incident.facts).length && html`<${Empty}>It is known from events, and has no readings.<//>`}
          ${Object.keys(incident.settings).length > 0 && html`<details><summary>Settings in force</summary><${Facts} class="across" rows=${keyed(incident.settings)} /></details>`}
        <//>
        <${Members} title="It explains" rows=${symptoms.filter(isSymptom)} />
        <${Members} title="The same fault elsewhere" rows=${symptoms.filter((each) => !isSymptom(each))} />
      </div>
      <div class="stack">
        <${Panel} title="Cost" class="early" tools=${html`<span class="muted">${incident.unpriced ? "At the fallback price" : "An estimate"}</span>`}>
          <dl class="figures">
            <div><dt>${isOpen ? "Lost so far" : "Lost"}</dt><dd>${incident.wasted_usd ? say.money(incident.wasted_usd, incident.currency) : incident.kind === "rule" ? "Unknown" : "Nothing"}</dd></div>
            ${incident.usd_per_hour > 0 && html`<div><dt>An hour</dt><dd>${say.money(incident.usd_per_hour, incident.currency)}</dd></div>`}
            <div><dt>GPUs stopped or slowed</dt><dd>${say.number(incident.blocked_gpus)}</dd></div>
          </dl>
        <//>
        <${Panel} title="Culprit" class="early">
          <${Facts} rows=${[
            ["GPUs", incident.gpus.length > 0 && html`<${Blamed} cluster=${incident.cluster} gpus=${incident.gpus} />`],
            ["Nodes", incident.nodes.length > 0 && incident.nodes.slice(0, GPUS_LISTED).map((node, n) => html`${n > 0 && ", "}<a href=${nodeLink(incident.cluster, node)}>${node}</a>`)],
            ["Cause", incident.cause && say.title(incident.cause)],
            ["Blame", incident.blame !== "unknown" && say.capital(incident.blame)],
            ["Workload", incident.workload && html`<a href=${workloadLink(incident)}>${say.job(incident)}</a>`],
            [incident.pod_count > 1 ? "Pods" : "Pod", incident.pods.length > 0 && html`<${Pods} of=${incident} />`],
            ["Slurm job", incident.slurm_job],
            ["User", incident.user && html`<a href=${link("/incidents", { state: "all", user: incident.user })}>${incident.user}</a>`],
            ["Team", incident.team],
            ["Pool", incident.pool && html`<a href=${poolLink(incident.cluster, incident.pool, UNFILTERED)}>${incident.pool}</a>`],
            ["Project", detail.project],
            ["Cluster", incident.cluster],
          ]} />
        <//>
        <${Panel} title="Timeline"><${Timeline} steps=${detail.timeline} causeId=${cause?.id} /><//>
      </div>
    </div>`;
}

export const Incident = ({ id }) =>
  html`<${Loaded} from=${useApi(`/incidents/${id}`)}>${(detail) => html`<${Detail} detail=${detail} />`}<//>`;
