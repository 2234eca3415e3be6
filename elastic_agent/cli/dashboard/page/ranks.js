// The part of a node's page that shows its ranks' stacks and output.
import {h} from "./dom.js";
import {clock, folded, note, section} from "./parts.js";

export function ranksSection(seats, workersPerSeat, query) {
  const ranks = seats.flatMap(({seat}) => Array.from({length: workersPerSeat}, (_, i) => seat * workersPerSeat + i));
  if (!ranks.length && !query) return null;
  return section("Stacks and output",
    ranks.length > 0 && h("p", {},
      h("button", {"data-ask": "stacks"}, "Stacks"), "Output of rank ",
      ranks.map(rank => h("button", {"data-ask": "logs", "data-rank": rank, "aria-label": `Output of rank ${rank}`}, rank))),
    h("div", {"aria-live": "polite"}, query && resultOf(query)));
}

function resultOf({kind, answer}) {
  if (!answer) return note("Asking the agent.");
  if (answer.error) return h("p", {}, `Error: ${answer.error}`);
  return [
    note(`From ${clock(answer.time)}, in round ${answer.round}. Press the button again to update it.`),
    kind === "stacks" ? stacks(answer) : output(answer)];
}

const ranksText = ({ranks, ranges}) => `${ranks.length > 1 ? "Ranks" : "Rank"} ${ranges}`;

function stacks({groups, unanswered}) {
  return [
    unanswered.map(agent => h("p", {}, `${ranksText(agent)}: no answer. The agent ${agent.reason}.`)),
    groups.map(group => [
      h("h3", {}, `${ranksText(group)}: ${group.summary}`),
      group.frames.length > 0 && frames(group),
      group.other_threads.length > 0 && folded("Other threads",
        group.other_threads.map(thread => [note(ranksText(thread)), frames(thread)]))])];
}

function frames(thread) {
  return h("pre", {}, thread.frames.map(({file, line, function: name, code, repeats}) => [
    `File "${file}", line ${line}, in ${name}\n`, code && `  ${code}\n`,
    repeats > 0 && `[Previous line repeated ${repeats} more times]\n`]));
}

function output(answer) {
  return [
    answer.ended && h("p", {}, `Rank ${answer.rank} ${answer.ended}.`),
    ["stdout", "stderr"].map(stream => [
      h("h3", {}, `${stream} of rank ${answer.rank}`),
      answer[stream].length ? h("pre", {}, answer[stream].join("\n")) : note("Nothing.")])];
}
