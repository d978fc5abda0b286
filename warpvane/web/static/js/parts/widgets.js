// The small pieces that every page is made of.
import { html, useEffect, useRef, useState } from "../lib.js";
import { here, incidentLink, refilter, useRoute } from "../router.js";
import { alarms, staleness } from "../data.js";
import { capital, moment, percent, title } from "../format.js";

const GLYPHS = { critical: "◆", warning: "▲", info: "●" };
export const glyph = (severity) => GLYPHS[severity];

export const Severity = ({ of }) =>
  html`<span class="tag ${of}"><span aria-hidden="true">${GLYPHS[of]}</span> ${capital(of)}</span>`;
export const Tag = ({ tone = "", title, children }) => html`<span class="tag ${tone}" title=${title}>${children}</span>`;
/** It stands in for activity, which a hung GPU reads as 100%. */
export const Hung = () => html`<${Tag} tone="critical">Hung<//>`;
export const Empty = ({ children }) => html`<p class="empty">${children}</p>`;
export const Problem = ({ error }) => error && html`<p class="problem" role="alert">${capital(error.message).replace(/\.$/, "")}.</p>`;
export const Time = ({ at, children }) => html`<time datetime=${at} title=${at && new Date(at).toString()}>${children ?? moment(at)}</time>`;

/** Marks what a stale cluster last reported. The style sheet greys the card or row that holds it. */
export function Stale({ cluster }) {
  const asOf = staleness.use().asOf.get(cluster);
  return asOf && html`<span class="tag as-of" title="Nothing has come from ${cluster} since ${moment(asOf)}">Stale</span>`;
}

export const Alarms = () => alarms.use().sentences.map((text) => html`<p class="banner alarm">▲ <${Prose} text=${text} /></p>`);

export function Heading({ title, lead, children }) {
  useEffect(() => void (document.title = `${title} · Warpvane`), [title]);
  return html`<div class="heading">
    <div><h1>${title}</h1>${lead && html`<p class="lead">${lead}</p>`}</div>
    <div class="controls">${children}</div>
  </div>`;
}

export const Panel = ({ title, tools, class: more = "", children }) =>
  html`<section class="panel ${more}" aria-label=${title}>
    <header><h2>${title}</h2>${tools}</header>
    ${children}
  </section>`;

/** Draws `children(data)` once there is data. */
export function Loaded({ from, children }) {
  if (from.data) return html`<div class="loaded" aria-busy=${from.loading}>${children(from.data)}</div>`;
  return from.error ? html`<${Problem} error=${from.error} />` : html`<p class="empty" aria-busy="true">Loading…</p>`;
}

/** `rows` are pairs of a label and a value. One with no value is left out. */
export const Facts = ({ rows, class: more = "" }) =>
  html`<dl class="facts ${more}">
    ${rows.map(([label, value]) => (value || value === 0) && html`<div><dt>${label}</dt><dd>${value}</dd></div>`)}
  </dl>`;

/** An open incident, which is no link if it isn't the caller's to open. */
export const IncidentTag = ({ of: { id, kind, severity } }) =>
  html`<a class="tag ${severity}" href=${id ? incidentLink(id) : null} title=${id ? severity : "It involves another project; ask an operator of all projects"}>
    ${glyph(severity)} ${title(kind)}
  </a>`;

export function Bar({ share, label }) {
  const filled = Math.min(Math.max(share || 0, 0), 1) * 100;
  return html`<span class="bar" role="img" aria-label=${label ?? percent(filled)}><i style=${{ width: `${filled}%` }} /></span>`;
}

/** Ten minutes as bars, from 0 to 100%. */
export const Spark = ({ values }) =>
  html`<span class="spark" role="img" aria-label="By the minute: ${values.map((each) => percent(each)).join(", ")}">
    ${values.map((each) => html`<i class=${each == null ? "gap" : ""} style=${{ height: `${each ?? 0}%` }} />`)}
  </span>`;

/** Links that set one name in the URL. `options` are [value, label, count]; null is the default. */
export function Tabs({ name, label, options, reset = {} }) {
  const chosen = useRoute().query[name] ?? null;
  const current = options.some(([value]) => value === chosen) ? chosen : null;
  return html`<nav class="tabs" aria-label=${label}>
    ${options.map(
      ([value, text, count]) =>
        html`<a href=${here({ [name]: value, page: null, ...reset })} aria-current=${value === current}>
          ${text}${count != null && html` <span class="count">${count.toLocaleString("en-US")}</span>`}
        </a>`,
    )}
  </nav>`;
}

/** `options` are [value, label]; "" is the default, and stays out of the URL. */
export function Select({ name, label, options, reset }) {
  const chosen = useRoute().query[name] ?? "";
  // A link may name something that has gone, and the filter must still say what it is.
  const all = options.some(([value]) => value === chosen) ? options : [...options, [chosen, chosen]];
  return html`<select aria-label=${label} value=${chosen} class=${chosen && "set"}
    onChange=${(event) => refilter({ [name]: event.target.value || null, ...reset?.(event.target.value) })}>
    ${all.map(([value, text]) => html`<option value=${value}>${text}</option>`)}
  </select>`;
}

export function Search({ label }) {
  const { q = "" } = useRoute().query;
  const [typed, setTyped] = useState(null);
  const timer = useRef();
  useEffect(() => () => clearTimeout(timer.current), []);
  function onInput({ target: { value } }) {
    setTyped(value);
    clearTimeout(timer.current);
    timer.current = setTimeout(() => {
      refilter({ q: value || null }, { replace: true });
      setTyped(null);
    }, 200);
  }
  return html`<input type="search" aria-label=${label} placeholder=${label} maxlength="200" value=${typed ?? q} onInput=${onInput} />`;
}

export function Check({ name, children }) {
  const checked = useRoute().query[name] != null;
  return html`<label class="check">
    <input type="checkbox" checked=${checked} onChange=${() => refilter({ [name]: checked ? null : 1 })} />${children}
  </label>`;
}

export function Command({ text, isBlock = false }) {
  const [copied, setCopied] = useState(false);
  // Browsers offer the clipboard only over HTTPS and on loopback.
  const copy = () => navigator.clipboard.writeText(text).then(() => setCopied(true), () => setCopied(false));
  return html`<div class="command">
    ${isBlock ? html`<pre><code>${text}</code></pre>` : html`<code>${text.split(" ").map((word, n) => [n > 0 && " ", html`<span>${word}</span>`])}</code>`}
    ${navigator.clipboard && html`<button onClick=${copy} onBlur=${() => setCopied(false)}>${copied ? "Copied" : "Copy"}</button>`}
  </div>`;
}

// One of these in a node's name would turn the rest of a sentence around.
const DIRECTION_MARKS = /\p{Bidi_Control}/gu;

/** Backticks mark the commands in an incident's sentences. */
export const Prose = ({ text }) =>
  text.replace(DIRECTION_MARKS, "\ufffd").split("`").map((part, n) => (n % 2 ? html`<code>${part}</code>` : part));
