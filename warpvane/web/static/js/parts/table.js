// Tables of paged lists.
import { html } from "../lib.js";
import { here, useRoute } from "../router.js";
import { number } from "../format.js";
import { Empty, Loaded } from "./bits.js";

/** A column is [heading, cell(row), class]. The class "number" aligns right. */
export function Table({ columns, rows, empty, footer }) {
  if (!rows.length) return html`<${Empty}>${empty}<//>`;
  const shown = columns.filter(Boolean);
  const cells = (row) => shown.map(([, cell, kind]) => html`<td class=${kind}>${cell(row)}</td>`);
  return html`<div class="scrolls">
    <table>
      <thead><tr>${shown.map(([heading, , kind]) => html`<th scope="col" class=${kind}>${heading}</th>`)}</tr></thead>
      <tbody>${rows.map((row) => html`<tr>${cells(row)}</tr>`)}</tbody>
      ${footer && html`<tfoot><tr>${cells(footer)}</tr></tfoot>`}
    </table>
  </div>`;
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
