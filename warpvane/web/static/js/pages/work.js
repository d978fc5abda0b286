// One pod or job, and what can be done about it.
import { html, useState } from "../lib.js";
import { workloadLink } from "../router.js";
import { get, send, useApi } from "../data.js";
import * as say from "../format.js";
import { Command, Empty, Facts, Loaded, Problem, Stale, Time } from "../parts/widgets.js";
import { Confirm, Dialog } from "../parts/dialog.js";
import { closeDialog, useSubject } from "../parts/pools.js";
import { Table } from "../parts/table.js";

const GRAVE = ["cancel", "delete", "reclaim"];
const BLANKS = { REPLICAS: "the number of replicas", PRIORITY: "a whole number", CLASS: "the name of a priority class, both times" };
const HINTS = {
  hold: "Held work can leave this page, so copy the Release command first.",
  reclaim: "It reads the database, so run it with the dashboard's settings.",
};

function Output({ action, answer }) {
  if (action === "logs") {
    return answer.text
      ? html`<p class="muted">Container ${answer.container}${answer.truncated && ", cut short"}</p><pre tabindex="0">${answer.text}</pre>`
      : html`<${Empty}>It has logged nothing.<//>`;
  }
  return html`<${Table} rows=${answer.items} empty="Kubernetes has no events for it. It keeps them for about an hour." columns=${[
    ["When", (event) => html`<${Time} at=${event.at} />`],
    ["Type", (event) => event.type],
    ["Reason", (event) => event.reason],
    ["Message", (event) => event.message, "wide"],
    ["Times", (event) => event.count, "number"],
  ]} />`;
}

/** What someone must know before pasting an offer's command. */
function Hint({ offer }) {
  const blank = offer.needs_value && Object.keys(BLANKS).find((word) => offer.command.includes(word));
  const text = blank ? `Replace ${blank} with ${BLANKS[blank]}.` : HINTS[offer.action];
  return text ? html`<p class="muted">${text}</p>` : null;
}

function Offer({ offer, isOn, target, onAsk }) {
  const [read, setRead] = useState({});
  const fetchIt = () => get(`/work/${offer.action}`, target).then((answer) => setRead({ answer }), (error) => setRead({ error }));
  return html`<li class="offer">
    ${isOn
      ? html`<button class=${GRAVE.includes(offer.action) ? "risky" : ""} onClick=${offer.reads ? fetchIt : onAsk}>${offer.label}</button>`
      : html`<b>${offer.label}</b>`}
    <div><p>${offer.effect}</p>${!isOn && offer.command && html`<${Command} text=${offer.command} /><${Hint} offer=${offer} />`}</div>
    <div class="output"><${Problem} error=${read.error} />${read.answer && html`<${Output} action=${offer.action} answer=${read.answer} />`}</div>
  </li>`;
}

function Offers({ offers, target, onAsk }) {
  const isOn = offers.enabled && offers.permitted;
  const why = target.kind === "run" ? "Warpvane acts only on Kubernetes" : offers.enabled ? "Actions need the operator role" : "Actions are off for this cluster";
  const lacking = offers.items.filter((offer) => !offer.supported);
  return html`${!isOn && lacking.length < offers.items.length && html`<p class="note">${why}, so these are the commands to run yourself. They are for <b>${target.cluster}</b>: check that your shell points there.
    ${offers.uid && " The wait step before a change stops it in another cluster, or if this work has been replaced."}</p>`}
    <ul class="offers">
      ${offers.items.map((offer) => offer.supported && html`<${Offer} key=${offer.action} offer=${offer} isOn=${isOn} target=${target} onAsk=${() => onAsk({ ...offer, uid: offers.uid })} />`)}
    </ul>
    ${lacking.length > 0 &&
    html`<details><summary>Not possible here: ${lacking.map((offer) => offer.label.toLowerCase()).join(", ")}</summary>
      <${Facts} rows=${lacking.map((offer) => [offer.label, offer.why_not])} />
    </details>`}`;
}

export function WorkDialog() {
  const [cluster = "", kind = "", namespace = "", name = ""] = useSubject();
  const target = { cluster, kind, namespace, name };
  const offers = useApi("/work/actions", target);
  const work = useApi("/work/item", target).data;
  // The uid is the one that was on the page when the button was pressed, so a new pod of the same name is never hit.
  const [asked, setAsked] = useState(null);
  const [done, setDone] = useState("");
  const perform = async ({ value = "" }) =>
    setDone((await send("POST", "/work/actions", { ...target, uid: asked.uid, action: asked.action, value, confirm: name })).message);

  return html`<${Dialog} title=${name} lead=${[cluster, namespace].filter(Boolean).join(" · ")} onClose=${closeDialog} class="medium">
    ${done && html`<p class="done" role="status">✓ ${done}</p>`}
    ${work &&
    html`<${Facts} class="across" rows=${[
      ["State", html`${say.capital(work.state)} <${Stale} cluster=${cluster} />`],
      ["Workload", html`<a href=${workloadLink(work)}>${say.job(work)}</a>`],
      ["Owner", offers.data?.owner],
      ["Team", work.team],
      ["Node", work.node],
      ["Asks for", say.requests(work.requests)],
      ["Priority", work.priority],
      ["Age", work.waited_s != null ? say.duration(work.waited_s) : work.since && say.ageIn(cluster, work.since)],
      ["Activity", work.hung ? "None, for it is hung" : work.activity_pct != null && say.percent(work.activity_pct)],
    ]} />
    <${Facts} rows=${[
      ["Cause", work.cause && [say.capital(say.cause(work.cause)), work.detail].filter(Boolean).join(": ")],
      [work.state === "waiting" ? "The scheduler says" : "Reason", work.reason],
    ]} />`}
    ${!(done && offers.error) && html`<${Loaded} from=${offers}>${(found) => html`<${Offers} offers=${found} target=${target} onAsk=${setAsked} />`}<//>`}
    ${asked &&
    html`<${Confirm} title="${asked.label}: ${name}?" lead=${asked.effect} verb=${asked.label} grave=${GRAVE.includes(asked.action)}
      onConfirm=${perform} onClose=${() => setAsked(null)}>
      ${asked.needs_value && html`<label>${asked.needs_value}<input name="value" required maxlength="253" /></label>`}
      <p class="muted">In ${cluster}. It is recorded in the audit log, under your name.</p>
    <//>`}
  <//>`;
}
