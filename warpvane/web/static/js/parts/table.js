// Tables of paged lists.
import { html, useLayoutEffect, useRef } from "../lib.js";
import { here, useRoute } from "../router.js";
import { number } from "../format.js";
import { Empty, Loaded } from "./widgets.js";

/** Turns each row into a card of labelled values while the columns don't fit side by side. */
function stackIfCramped(frame) {
  frame.removeAttribute("data-stacked");
  frame.toggleAttribute("data-stacked", frame.scrollWidth > frame.clientWidth);
}

function Frame({ children }) {
  const frame = useRef();
  useLayoutEffect(() => stackIfCramped(frame.current));
  useLayoutEffect(() => {
    const element = frame.current;
    // Stacking changes the height, which the observer may not do within its own call.
    const observer = new ResizeObserver(() => requestAnimationFrame(() => stackIfCramped(element)));
    observer.observe(element);
    return () => observer.disconnect();
  }, []);
  return html`<div class="table" ref=${frame}>${children}</div>`;
}

/**
 * A column is [heading, cell(row), classes]. The class "number" aligns right, "wide" is text that wraps,
 * and "plain" needs no label when rows are stacked.
 */
export function Table({ columns, rows, empty, footer }) {
  if (!rows.length) return html`<${Empty}>${empty}<//>`;
  const shown = columns.filter(Boolean);
  const cells = (row) => shown.map(([heading, cell, kind]) => html`<td class=${kind} data-label=${heading || null}>${cell(row)}</td>`);
  return html`<${Frame}>
    <table>
      <thead><tr>${shown.map(([heading, , kind]) => html`<th scope="col" class=${kind}>${heading}</th>`)}</tr></thead>
      <tbody>${rows.map((row) => html`<tr>${cells(row)}</tr>`)}</tbody>
      ${footer && html`<tfoot><tr>${cells(footer)}</tr></tfoot>`}
    </table>
  <//>`;
}

/** `name` is where the URL keeps this list's cursor, and must end in "page". */
export function Pager({ page, name = "page" }) {
  const cursor = useRoute().query[name];
  if (!cursor && !page.next) return null;
  const first = Number(cursor ?? 0) + 1;
  const back = page.previous && page.previous !== "0" ? page.previous : null;
  return html`<nav class="pager" aria-label="Pages">
    ${page.total != null && page.items.length > 0 &&
    html`<span>${number(first)}–${number(first + page.items.length - 1)} of ${number(page.total)}</span>`}
    ${cursor && html`<a class="button" href=${here({ [name]: back })}>${page.total == null ? "Newest" : "Previous"}</a>`}
    ${page.next && html`<a class="button" href=${here({ [name]: page.next })}>Next</a>`}
  </nav>`;
}

export const PagedTable = ({ from, name, ...table }) =>
  html`<${Loaded} from=${from}>
    ${(page) => html`<${Table} rows=${page.items} ...${table} /><${Pager} page=${page} name=${name} />`}
  <//>`;
