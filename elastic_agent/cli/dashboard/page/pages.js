// The four pages. Each function turns the server's JSON into a title and elements.
import {groupBy, h} from "./dom.js";
import {
  account, badge, clock, duration, events, href, longTable, nodeLink, note, percent, rounds, runHref,
  section, table, timeline,
} from "./parts.js";
import {ranksSection} from "./ranks.js";

const MOST_TILES = 64;  // With more seats, each tile is a small square.
const HEALTHY_STATES = ["running", "finished", "ready", "stopped", "spare"];

// The JSON rounds a long run's goodput up to 1, although every run loses the time of its start.
const goodputText = goodput => percent(Math.min(goodput, 0.9999));
const allJobs = () => h("a", {href: "#jobs"}, "All jobs");
const heading = (name, state) => h("h1", {}, h("span", {}, name), " ", badge(state));
const phaseOf = status => status.phase === "running" && status.progress.stalled ? "stalled" : status.phase;
const stragglersOn = (status, node) => status.stragglers.filter(s => s.node === node);

function stateOf(status, {node, state}) {
  if (state !== "running") return state;
  if (status.progress.stalled) return "stalled";
  return stragglersOn(status, node).length ? "straggler" : state;
}

export function emptyPage(job) {
  return {title: job || "Jobs", body: [job && h("nav", {}, allJobs()), h("h1", {}, job || "Jobs")]};
}

export function jobsPage({jobs}) {
  const rows = jobs.map(({job, phase, round, size, goodput, reason}) => [
    job, h("a", {href: href(job)}, job), badge(phase), round, size,
    typeof goodput === "number" && goodputText(goodput), reason]);
  return {title: "Jobs", body: [
    h("h1", {}, "Jobs"),
    rows.length
      ? table(["Job", "State", "Round", "Seats", "Goodput", "Latest"], rows)
      : note("This etcd has no job.")]};
}

export function jobPage({status, history, present, departures, earlier_runs, labels}) {
  const {job, seats, spares} = status;
  const notes = [
    status.phase === "abandoned" && "All its agents are gone. The last that happened:",
    status.reason, status.saved, status.waiting_for, status.provider_problem, ...status.unreadable,
    ...status.warnings.map(warning => `Warning: ${warning}`),
    status.failed_saves > 0 && `Checkpoints that could not be saved: ${status.failed_saves}.`];
  const problems = problemsOf(status);
  const seatTile = seat => {
    const state = stateOf(status, seat);
    return {key: seat.seat, node: seat.node, state, caption: `seat ${seat.seat}, ${state}`};
  };
  const spareTile = ({agent, node, warm}) => ({key: agent, node, state: "spare", caption: warm ? "warm" : "cold"});
  return {title: `${phaseOf(status)}: ${job}`, body: [
    h("nav", {}, allJobs()),
    heading(job, phaseOf(status)),
    h("div", {"data-key": "notes"}, notes.map(text => text && h("p", {}, text))),
    figures(status, history),
    problems.length > 0 && section("Needs attention", longTable(["Node", "State", "What"],
      problems.map(([key, node, state, what]) => [key, nodeLink(job, node), badge(state), what]))),
    timeSection(history, labels),
    section("Seats", seats.length > MOST_TILES && [note(countsOf(status)), finder()],
      seats.length ? grid(job, seats.map(seatTile)) : note("No round has started.")),
    section("Spares", spares.length ? grid(job, spares.map(spareTile)) : note("None.")),
    departures.length > 0 && section("Nodes that have gone", departuresTable(job, departures, present)),
    history.rounds.length > 0 && section("Rounds", rounds(history.rounds, job)),
    history.events.length > 0 && section("Events", events(history.events)),
    earlier_runs.length > 0 && section("Earlier runs", earlierRuns(job, earlier_runs))]};
}

export function earlierRunPage({history, labels}) {
  const {job, phase, launched, replaced} = history;
  return {title: `earlier run: ${job}`, body: [
    h("nav", {}, allJobs(), " / ", h("a", {href: href(job)}, job)),
    heading(`Earlier run ${history.run}`, phase),
    h("p", {}, `It was launched at ${clock(launched)}. A new run replaced it at ${clock(replaced)}.`),
    timeSection(history, labels),
    history.rounds.length > 0 && section("Rounds", rounds(history.rounds)),
    history.events.length > 0 && section("Events", events(history.events))]};
}

function departuresTable(job, departures, present) {
  return longTable(["Node", "Last seen", "Why"], departures.map(({node, last_seen, why}) => [
    `${node} ${last_seen}`, nodeLink(job, node), last_seen ? clock(last_seen) : "not known",
    present.includes(node) ? `${why}. It is back.` : why]));
}

function earlierRuns(job, runs) {
  const row = ({number, launched, phase, elapsed, restarts, goodput, reason}) => [
    number, h("a", {href: runHref(job, number)}, clock(launched)), badge(phase), duration(elapsed),
    restarts, goodput !== null && goodputText(goodput), reason];
  return table(["Launched", "State", "Lasted", "Restarts", "Goodput", "Latest"], runs.map(row));
}

function timeSection(history, labels) {
  return history.elapsed > 0 && section("Time", timeline(history, labels), account(history, labels),
    history.rounds.some(({round}) => round > 1) && !history.knows_steps
      && note("The script's steps are not known, so any that it did again count as training."));
}

function figures(status, history) {
  const figure = (name, value) => h("div", {"data-key": name}, h("b", {}, value), h("span", {class: "dim"}, name));
  const {step, collectives} = status.progress, {budget, budget_used} = status;
  return h("div", {class: "figures", "data-key": "figures"},
    history.goodput !== null && figure("goodput", goodputText(history.goodput)),
    figure(`lost of ${duration(history.elapsed)}`, duration(history.time_lost)),
    figure("round", status.round),
    figure("restarts", status.restarts),
    budget === null
      ? figure("charged, with no limit", budget_used)
      : figure("of the budget used", `${budget_used} of ${budget}`),
    step ? figure("step", step) : collectives > 0 && figure("collectives this round", collectives));
}

// Returns a row for each problem: a key, a node, the node's state and a sentence.
function problemsOf(status) {
  const seatsThatAre = (...states) => status.seats.filter(({state}) => states.includes(state))
    .map(s => [`seat ${s.seat}`, s.node, s.state, `seat ${s.seat}`]);
  return [
    ...seatsThatAre("failed", "gone"),
    ...status.stragglers.map(s => [`rank ${s.rank}`, s.node, "straggler", `rank ${s.rank} holds the others up`]),
    ...status.unfit.map(u => [`unfit ${u.node}`, u.node, "unfit", u.reason]),
    ...status.excluded.map(e => [`excluded ${e.node}`, e.node, "excluded", e.reason]),
    // Every seat may be in these states, so they come last.
    ...seatsThatAre("stalled", "stopping")];
}

function countsOf(status) {
  const byState = groupBy(status.seats, seat => stateOf(status, seat));
  return [...byState].map(([state, seats]) => `${seats.length} ${state}`).join(", ");
}

const finder = () => h("form", {},
  h("input", {name: "node", required: "", "aria-label": "A node's name", placeholder: "A node's name"}),
  h("button", {}, "Show"));

function grid(job, tiles) {
  const isDense = tiles.length > MOST_TILES;
  const tile = ({key, node, state, caption}) => h("a", {
    "data-key": key, class: `tile ${state}`, href: href(job, node), title: `${node}: ${caption}`,
    // Keyboard users have the search form and the list of problems, not thousands of tab stops.
    ...isDense && {tabindex: -1},
  }, isDense ? !HEALTHY_STATES.includes(state) && "!" : [h("b", {}, node), h("small", {}, caption)]);
  return h("div", {class: isDense ? "grid dense" : "grid"}, tiles.map(tile));
}

export function nodePage({status, history, present, absent, departures, workers_per_seat}, node, query) {
  const {job} = status, isOfNode = one => one.node === node;
  const seats = status.seats.filter(isOfNode), spare = status.spares.find(isOfNode);
  const excluded = status.excluded.find(isOfNode), unfit = status.unfit.find(isOfNode), away = absent.find(isOfNode);
  const nodeEvents = history.events.filter(event => isOfNode(event) || event.cause?.node === node);
  const blamed = history.rounds.filter(round => round.cause?.node === node);
  const isPresent = present.includes(node), went = departures.filter(isOfNode);

  let state = "unknown";
  if (excluded) state = "excluded";
  else if (away?.state === "gone") state = "gone";
  else if (seats.length) state = stateOf(status, seats[0]);
  else if (away) state = away.state;
  else if (isPresent) state = unfit ? "unfit" : spare ? "spare" : "idle";
  else if (nodeEvents.length) state = "gone";

  const sentences = [
    isPresent && "It has an agent in this job now.",
    away && `${away.last_seen ? `Last seen at ${clock(away.last_seen)}` : "Gone"}: ${away.why}.`,
    !isPresent && !away && nodeEvents.length > 0 && `Last heard of at ${clock(nodeEvents.at(-1).time)}: ${nodeEvents.at(-1).message}`,
    state === "unknown" && `No node of this name is known in this run of ${job}.`,
    excluded && `Excluded: ${excluded.reason}.`,
    unfit && `Unfit: ${unfit.reason}.`,
    ...seats.map(seat => `It ${isPresent ? "has" : "had"} seat ${seat.seat}, at ${seat.address}.`),
    ...stragglersOn(status, node).map(({rank}) => `Rank ${rank} holds the others up.`),
    spare && isPresent && `It is a ${spare.warm ? "warm" : "cold"} spare, at ${spare.address}. No seat: ${spare.why_no_seat}.`];
  return {title: `${state}: ${node} in ${job}`, body: [
    h("nav", {}, allJobs(), " / ", h("a", {href: href(job)}, job), " ", badge(phaseOf(status))),
    heading(node, state),
    h("div", {}, sentences.map(text => text && h("p", {}, text))),
    ranksSection(isPresent ? seats : [], workers_per_seat, query),
    went.length > 0 && section("When it went", departuresTable(job, went, present)),
    blamed.length > 0 && section("Rounds that it ended", rounds(blamed, job)),
    nodeEvents.length > 0 && section("Events", events(nodeEvents))]};
}
