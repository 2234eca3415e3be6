// The pieces that the pages are made of.
import {h} from "./dom.js";

// The Swedish locale writes dates as `resilient history` does: 2026-12-30 03:15:00 UTC.
const DATES = new Intl.DateTimeFormat("sv-SE", {dateStyle: "short", timeStyle: "long"});
const FIRST_ROWS = 20;

export const clock = time => DATES.format(time * 1000);

// `percent` and `duration` give the same text as their namesakes in rendezvous/util/text.py.
export function percent(share) {
  const text = `${(100 * share).toFixed(1)}%`;
  if (text === "0.0%" && share > 0) return "<0.1%";
  return text === "100.0%" && share < 1 ? ">99.9%" : text;
}

export function duration(s) {
  const rounded = +s.toFixed(s < 0.01 ? 3 : s < 10 ? 2 : 1);
  if (rounded < 60) return `${rounded} s`;
  const [count, large, small] = Math.round(s) < 3600 ? [Math.round(s), "min", "s"] : [Math.round(s / 60), "h", "min"];
  return `${Math.floor(count / 60)} ${large}` + (count % 60 ? ` ${count % 60} ${small}` : "");
}

export const href = (job, node) => "#" + new URLSearchParams({job, ...node && {node}});
export const runHref = (job, run) => "#" + new URLSearchParams({job, run});
export const nodeLink = (job, node) => h("a", {href: href(job, node)}, node);
export const badge = state => h("span", {class: `badge ${state}`}, state);
export const note = (...parts) => h("p", {class: "dim"}, parts);
export const section = (title, ...body) => h("section", {"data-key": title}, h("h2", {}, title), body);
export const folded = (title, ...body) => h("details", {}, h("summary", {}, title), body);

// Each row is its key, followed by its cells. On a phone every cell is shown with its heading.
export function table(heads, rows) {
  return h("table", {class: "rows"},
    h("thead", {}, h("tr", {}, heads.map(head => h("th", {scope: "col"}, head)))),
    h("tbody", {}, rows.map(([key, ...cells]) => h("tr", {"data-key": key},
      cells.map((cell, column) => h("td", {"data-head": heads[column]}, cell))))));
}

export function longTable(heads, rows) {
  const rest = rows.slice(FIRST_ROWS);
  return [table(heads, rows.slice(0, FIRST_ROWS)),
    rest.length > 0 && folded(`${rest.length} more`, table(heads, rest))];
}

export function timeline({timeline: spans, launched}, labels) {
  if (!spans.length) return null;
  const first = spans[0].start, last = spans.at(-1).end;
  const piece = ({class: name, start, end}) => h("span", {
    class: `time-${name}`,
    title: `${labels[name]}: ${duration(end - start)}, from ${clock(start)}`,
    style: `left: ${100 * (start - first) / (last - first)}%; width: ${100 * (end - start) / (last - first)}%`,
  });
  return [
    h("div", {class: "bar", role: "img", "aria-label": "The classes of the table below, over time"},
      spans.map(piece)),
    h("div", {class: "axis dim"}, h("span", {}, clock(first)), h("span", {}, clock(last))),
    first > launched + 1 && note(
      `The job was launched at ${clock(launched)}. The events of its first part are no longer kept, `,
      "so that is in the table and not in the bar."),
  ];
}

export function account({account: seconds, elapsed}, labels) {
  return h("table", {class: "account"}, h("tbody", {},
    Object.entries(labels).map(([name, label]) => h("tr", {class: seconds[name] ? "" : "dim"},
      h("th", {scope: "row"}, h("span", {class: `swatch time-${name}`}), label),
      h("td", {}, duration(seconds[name])),
      h("td", {}, percent(seconds[name] / elapsed))))));
}

// Without `job`, nodes are not linked: their pages describe only the current run.
export function rounds(some, job) {
  const row = ({round, started, trained, time_lost, phases, cause, outcome}) => {
    const parts = Object.entries(phases).map(([name, s]) => `${name.replace("_", " ")} ${duration(s)}`);
    return [round, round, clock(started), duration(trained), time_lost !== null && duration(time_lost), [
      outcome && h("p", {"data-key": "outcome"}, outcome),
      parts.length > 0 && note(parts.join(", ")),
      cause?.node && h("p", {"data-key": "node"}, "Node ", job ? nodeLink(job, cause.node) : cause.node),
      cause?.detail && folded("Error and stack", h("pre", {}, cause.detail))]];
  };
  return longTable(["Round", "Started", "Trained", "Lost", "Outcome"], some.map(row).reverse());
}

export function events(some) {
  return longTable(["When", "What"], some.map(e => [e.number, clock(e.time), e.message]).reverse());
}
