"use strict";
// Everything from the store goes in through h(), as text. Nothing here parses HTML.
function h(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children.flat(Infinity).filter(child => child || child === 0));
  return element;
}

const route = () => new URLSearchParams(location.hash.slice(1));
const clock = time => new Date(time * 1000).toLocaleString();
const badge = state => h("span", {className: `badge ${state}`}, state);
const note = (...parts) => h("p", {className: "dim"}, parts);
const section = (title, ...body) => h("section", {}, h("h2", {}, title), body);
const table = (heads, rows) => h("table", {},
  h("tr", {}, heads.map(head => h("th", {}, head))),
  rows.map(row => h("tr", {}, row.map(cell => h("td", {}, cell)))));

function duration(s) {
  if (s < 10) return `${+s.toFixed(2)} s`;
  if (s < 120) return `${s.toFixed(0)} s`;
  return s < 7200 ? `${(s / 60).toFixed(0)} min` : `${(s / 3600).toFixed(1)} h`;
}

function href(node) {
  const job = route().get("job");
  return "#" + new URLSearchParams({...job && {job}, ...node && {node}});
}

function tile(node, className, caption) {
  return h("a", {className: `tile ${className}`, href: href(node), title: `${node}: ${caption}`},
    h("b", {}, node), h("small", {}, caption));
}

const stragglersOn = (status, node) => status.stragglers.filter(s => s.node === node);

function seatTile(status, {node, seat, state}) {
  const shown = state === "running" && stragglersOn(status, node).length ? "straggler" : state;
  return tile(node, shown, `seat ${seat}, ${shown}`);
}

const grid = tiles => h("div", {className: tiles.length > 64 ? "grid dense" : "grid"}, tiles);

function jobsPage({jobs}) {
  const rows = jobs.map(job => [
    h("a", {href: "#" + new URLSearchParams({job: job.job})}, job.job),
    badge(job.phase), job.round, job.size, job.reason]);
  return [h("h1", {}, "Jobs"),
    rows.length ? table(["Job", "", "Round", "Seats", "Latest"], rows) : note("This etcd has no job.")];
}

function jobPage({status, history}) {
  const figure = (name, value) => h("div", {}, h("b", {}, value), h("span", {className: "dim"}, name));
  const {step, collectives} = status.progress;
  const notes = [status.reason, status.waiting_for, status.provider_problem, ...status.unreadable,
    ...status.warnings.map(warning => `Warning: ${warning}`)];
  return [
    h("h1", {}, status.job, badge(status.phase)),
    status.phase === "abandoned" && h("p", {}, "All its agents are gone."),
    notes.map(text => text && h("p", {}, text)),
    h("div", {className: "figures"},
      figure("round", status.round),
      figure("restarts", status.restarts),
      figure("charged to the budget", status.budget_used),
      history.goodput !== null && figure("goodput", `${(100 * history.goodput).toFixed(1)}%`),
      figure("lost to restarts", duration(history.time_lost)),
      step ? figure("step", step) : collectives > 0 && figure("collectives this round", collectives)),
    section("Seats", status.seats.length
      ? grid(status.seats.map(seat => seatTile(status, seat)))
      : note("No round has started.")),
    section("Spares", status.spares.length
      ? grid(status.spares.map(s => tile(s.node, "spare", s.warm ? "warm" : "cold")))
      : note("None.")),
    status.stragglers.length > 0 && section("Stragglers", table(["Node", "Rank"],
      status.stragglers.map(s => [h("a", {href: href(s.node)}, s.node), s.rank]))),
    status.unfit.length > 0 && section("Unfit", table(["Node", "Why"],
      status.unfit.map(u => [u.node, u.reason]))),
    status.excluded.length > 0 && section("Excluded", table(["Node", "Why"],
      status.excluded.map(e => [h("a", {href: href(e.node)}, e.node), e.reason]))),
    history.rounds.length > 0 && section("Rounds", timeline(history.rounds), rounds(history.rounds)),
  ];
}

function timeline(all) {
  const piece = (className, seconds, label, title) => {
    const element = h("span", {className, title}, label);
    element.style.flexGrow = 1000 * seconds;
    return element;
  };
  return h("div", {className: "bar"}, all.map(r => [
    piece("ran", r.seconds, r.round, `round ${r.round}: ${duration(r.seconds)}`),
    r.time_lost !== null && piece("lost", r.time_lost, "", `${duration(r.time_lost)} lost`)]));
}

function rounds(some) {
  return table(["Round", "Started", "Ran", "Lost", "Node", "Outcome"], some.toReversed().map(r => {
    const phases = Object.entries(r.phases).map(([name, s]) => `${name.replace("_", " ")} ${duration(s)}`);
    const {node, detail} = r.cause ?? {};
    return [r.round, clock(r.started), duration(r.seconds), r.time_lost !== null && duration(r.time_lost),
      node && h("a", {href: href(node)}, node),
      [r.outcome, phases.length > 0 && note(phases.join(", ")),
        detail && h("details", {id: `round-${r.round}`},
          h("summary", {}, "Error and stack"), h("pre", {}, detail))]];
  }));
}

function nodePage({status, history}, node) {
  const seats = status.seats.filter(s => s.node === node);
  const spare = status.spares.find(s => s.node === node);
  const excluded = status.excluded.find(e => e.node === node);
  const events = history.events.filter(e => e.node === node || e.cause?.node === node);
  const blamed = history.rounds.filter(r => r.cause?.node === node);
  const state = excluded ? "excluded" : seats[0]?.state ?? (spare ? "spare" : "gone");
  const last = events.at(-1);
  return [
    h("p", {}, h("a", {href: href()}, `\u2190 ${status.job}`)),
    h("h1", {}, node, badge(state)),
    excluded && h("p", {}, `Excluded: ${excluded.reason}.`),
    seats.map(s => h("p", {}, `Seat ${s.seat}, at ${s.address}: ${s.state}.`)),
    stragglersOn(status, node).map(s => h("p", {}, `Rank ${s.rank} holds the others up.`)),
    spare && h("p", {}, `A ${spare.warm ? "warm" : "cold"} spare, at ${spare.address}.`),
    ["gone", "excluded"].includes(state) && h("p", {}, last
      ? `The last that is known of it, from ${clock(last.time)}: ${last.message}`
      : "It has no agent in this job, and is in none of the events that are kept. "
        + "It may have been a spare, which leaves without one."),
    blamed.length > 0 && section("Rounds that it ended", rounds(blamed)),
    events.length > 0 && section("Events", table(["When", "What"],
      events.toReversed().map(e => [clock(e.time), e.message]))),
  ];
}

let state = null, drawn = "", heardAt = null;

function draw() {
  const picture = JSON.stringify(state) + location.hash;
  if (!state || picture === drawn || !getSelection().isCollapsed) return;
  drawn = picture;
  const node = route().get("node");
  const open = [...document.querySelectorAll("details[open]")].map(element => element.id);
  const page = state.jobs ? jobsPage(state) : node ? nodePage(state, node) : jobPage(state);
  document.querySelector("main").replaceWith(h("main", {}, page));
  for (const id of open) document.getElementById(id)?.setAttribute("open", "");
  document.title = state.status ? `${state.status.job}: ${state.status.phase}` : "resilient";
}

async function refresh() {
  const job = route().get("job") ?? "";
  const answer = await fetch("state?" + new URLSearchParams({job})).then(response => response.json())
    .catch(() => ({error: "the dashboard's server does not answer."}));
  if (job !== (route().get("job") ?? "")) return;
  if (!answer.error) [state, heardAt] = [answer, Date.now() / 1000];
  const trouble = document.getElementById("trouble");
  trouble.hidden = !answer.error;
  trouble.textContent = `Not live: ${answer.error}` + (heardAt ? ` This is from ${clock(heardAt)}.` : "");
  draw();
}

addEventListener("hashchange", () => { getSelection().removeAllRanges(); draw(); refresh(); });
(async function follow() {
  try { await refresh(); } finally { setTimeout(follow, 1000); }
})();
