// One incident: what happened, the evidence, what it costs and what to do.
import { html, useState } from "../lib.js";
import { UNFILTERED, gpuLink, incidentLink, poolLink, workloadLink } from "../router.js";
import { send, useApi } from "../data.js";
import * as say from "../format.js";
import { Command, Empty, Facts, Heading, Loaded, Panel, Prose, Severity, Tag, Time } from "../parts/bits.js";
import { Chart, inUnit } from "../parts/chart.js";
import { Confirm } from "../parts/dialog.js";
import { EndSilence } from "./audit.js";
import { Status, incidentColumns } from "../parts/incident_list.js";
import { Table } from "../parts/table.js";

const DECISIONS = {
  acknowledged: ["Acknowledge", "Says that you are on it. Reminders stop unless it gets more severe or has a new fault."],
  resolved: ["Resolve", "Closes it, as you have put it right. It reopens if the trouble goes on."],
  false_positive: ["False positive", "Closes it as no trouble, and takes its loss out of the totals."],
};
const LENGTHS = [[60, "1 hour"], [240, "4 hours"], [1440, "1 day"], [10_080, "1 week"]];
const DELIVERIES = { sent: "sent to", pending: "waiting for", refused: "refused by", folded: "in a summary for", dropped: "dropped for" };
const GPUS_LISTED = 16;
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

function Asking({ what, detail, onClose }) {
  const { incident } = detail;
  const path = `/incidents/${incident.id}`;
  const note = html`<label>Note<input name="note" maxlength="500" placeholder="Optional" /></label>`;
  if (what.id) {
    return html`<${EndSilence} silence=${what} onClose=${onClose} />`;
  }
  if (what !== "silence") {
    const [verb, lead] = DECISIONS[what];
    return html`<${Confirm} title=${verb} lead=${lead} verb=${verb} onClose=${onClose}
      onConfirm=${(form) => send("POST", `${path}/handling`, { action: what, note: form.note })}>${note}<//>`;
  }
  return html`<${Confirm} title="Silence" lead="Nobody hears of it for a while. It is still recorded, and is sent if it outlasts the silence."
    verb="Silence" onClose=${onClose}
    onConfirm=${(form) => send("POST", `${path}/silences`, { covers: form.covers, minutes: Number(form.minutes), reason: form.note })}>
    <label>What<select name="covers">
      <option value="incident">This incident, with the faults that it has now</option>
      ${detail.may_silence_widely && incident.nodes.length > 0 && html`<option value="node">Everything on ${incident.nodes.length > 1 ? `its ${incident.nodes.length} nodes` : incident.nodes[0]}</option>`}
      ${detail.may_silence_widely && incident.workload && html`<option value="workload">Everything about ${say.job(incident)}</option>`}
    </select></label>
    <label>For<select name="minutes">${LENGTHS.map(([minutes, text]) => html`<option value=${minutes}>${text}</option>`)}</select></label>
    ${note}
  <//>`;
}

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
      ["State", (fault) => (fault.resolved_at ? html`<${Tag}>Recovered<//>` : html`<${Severity} of=${fault.severity} />`)],
    ]} />
  <//>`;
}

const Recurrence = ({ incident }) =>
  incident.occurrences > 1 &&
  html`<p>It has come ${say.number(incident.occurrences)} times since ${say.moment(incident.started_at)}.
    ${incident.cleared_at && !incident.resolved_at && ` It has been away since ${say.moment(incident.cleared_at)}, and stays open in case it returns.`}</p>`;

function Step({ what }) {
  const [, kind, id] = what.match(/^(\w+) opened, as ([0-9a-f]+)$/) ?? [];
  const [, cause] = what.match(/^put under ([0-9a-f]+)$/) ?? [];
  return id ? html`<a href=${incidentLink(id)}>${say.title(kind)}</a> opened` : cause ? html`Put under <a href=${incidentLink(cause)}>its cause</a>` : say.capital(what);
}

const Timeline = ({ steps }) =>
  html`<ol class="timeline">
    ${steps.map(
      (step) => html`<li>
        <${Time} at=${step.at} />
        <p><${Step} what=${step.what} /></p>
        ${Object.entries(step.deliveries).map(([channel, state]) => html`<p class="muted">${say.capital(DELIVERIES[state] ?? state)} ${channel}</p>`)}
      </li>`,
    )}
  </ol>`;

function Detail({ detail }) {
  const { incident, cause, symptoms, may_operate: mayOperate } = detail;
  const [asking, setAsking] = useState(null);
  const isOpen = !incident.resolved_at;
  const button = (what, text, look) => html`<button class=${look} onClick=${() => setAsking(what)}>${text}</button>`;
  const silences = detail.silences.filter((each) => new Date(each.ends_at) > Date.now());
  return html`<${Heading} title=${say.title(incident.kind)} lead=${html`<${Severity} of=${incident.severity} /> <${Status} of=${incident} /> <code>${incident.id}</code>`}>
      ${mayOperate && isOpen && html`${!incident.handling && button("acknowledged", "Acknowledge", "primary")}${button("silence", "Silence")}${button("resolved", "Resolve")}`}
      ${mayOperate && incident.resolution !== "false_positive" && button("false_positive", "False positive")}
      ${!mayOperate && isOpen && html`<span class="muted">Acknowledging and silencing need the operator role.</span>`}
    <//>
    <div class="split">
      <div class="stack">
        <section class="panel verdict ${incident.severity}">
          <p class="statement"><${Prose} text=${incident.summary} /></p>
          ${cause && html`<p>This is a symptom of <a href=${incidentLink(cause.id)}>${say.title(cause.kind)}</a>: <${Prose} text=${cause.summary} /></p>`}
          <${Recurrence} incident=${incident} />
          ${incident.muted && html`<p class="note">It pages nobody, as ${incident.muted}.</p>`}
          ${silences.map((each) => html`<p class="note">Silenced until ${say.moment(each.ends_at)} by ${each.created_by}${each.reason && `: ${each.reason}`} ${mayOperate && button(each, "End silence")}</p>`)}
          ${silences.length > 0 && detail.partly_silenced && html`<p class="note">The alert is still sent, because it has other faults that no silence matches.</p>`}
          <h2>What to do</h2>
          <p><${Prose} text=${incident.action} /> <a href=${detail.docs_url} target="_blank" rel="noreferrer">Runbook ↗</a></p>
          <p class="muted">Run first${detail.command_node && `, on ${detail.command_node}`}:</p>
          <${Command} text=${detail.command} />
        </section>
        <${Faults} incident=${incident} />
        <${Panel} title="Evidence">
          ${incident.reference && html`<p class="muted">Compared with ${incident.reference.replace(/\.$/, "")}.${incident.evidence.length > 0 && " The shaded period is the trouble."}</p>`}
          <${Evidence} incident=${incident} />
          ${incident.xids.length > 0 && html`<${Table} rows=${incident.xids} columns=${XID_COLUMNS.toSpliced(1, 0, ["Device", ({ device }) => `${device.node} ${device.index == null ? device.pci : `GPU ${device.index}`}`])} />`}
          <${Facts} class="across" rows=${keyed(incident.facts)} />
          ${!incident.evidence.length && !incident.xids.length && !Object.keys(incident.facts).length && html`<${Empty}>It is known from events, and has no readings.<//>`}
          ${Object.keys(incident.settings).length > 0 && html`<details><summary>Settings in force</summary><${Facts} class="across" rows=${keyed(incident.settings)} /></details>`}
        <//>
        ${symptoms.length > 0 && html`<${Panel} title="It explains"><${Table} rows=${symptoms.slice(0, 50)} columns=${incidentColumns(true)} /><//>`}
      </div>
      <div class="stack">
        <${Panel} title="Cost" tools=${html`<span class="muted">${incident.unpriced ? "At the fallback price" : "An estimate"}</span>`}>
          <dl class="figures">
            <div><dt>${isOpen ? "Lost so far" : "Lost"}</dt><dd>${incident.wasted_usd ? say.money(incident.wasted_usd, incident.currency) : "Nothing"}</dd></div>
            ${incident.usd_per_hour > 0 && html`<div><dt>An hour</dt><dd>${say.money(incident.usd_per_hour, incident.currency)}</dd></div>`}
            <div><dt>GPUs stopped or slowed</dt><dd>${say.number(incident.blocked_gpus)}</dd></div>
          </dl>
        <//>
        <${Panel} title="Culprit">
          <${Facts} rows=${[
            ["GPUs", incident.gpus.length > 0 && html`<${Blamed} cluster=${incident.cluster} gpus=${incident.gpus} />`],
            ["Nodes", !incident.gpus.length && incident.nodes.slice(0, GPUS_LISTED).join(", ")],
            ["Cause", incident.cause && say.title(incident.cause)],
            ["Blame", incident.blame !== "unknown" && say.capital(incident.blame)],
            ["Workload", incident.workload && html`<a href=${workloadLink(incident)}>${say.job(incident)}</a>`],
            ["Team", incident.team],
            ["Pool", incident.pool && html`<a href=${poolLink(incident.cluster, incident.pool, UNFILTERED)}>${incident.pool}</a>`],
            ["Project", detail.project],
            ["Cluster", incident.cluster],
          ]} />
        <//>
        <${Panel} title="Timeline"><${Timeline} steps=${detail.timeline} /><//>
      </div>
    </div>
    ${asking && html`<${Asking} what=${asking} detail=${detail} onClose=${() => setAsking(null)} />`}`;
}

export const Incident = ({ id }) =>
  html`<${Loaded} from=${useApi(`/incidents/${id}`)}>${(detail) => html`<${Detail} detail=${detail} />`}<//>`;
