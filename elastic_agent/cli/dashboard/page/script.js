// Polls the server, and shows the page that the URL's fragment names.
import {h, update} from "./dom.js";
import {earlierRunPage, emptyPage, jobPage, jobsPage, nodePage} from "./pages.js";
import {clock, href} from "./parts.js";

const ASK_EVERY = 1000;
const LATE_AFTER = 4000;  // An answer may still come, but until then the page is not live.
const GIVE_UP_AFTER = 30000;
const NO_ANSWER = "the dashboard's server does not answer.";
const OLD_TOKEN = "the dashboard has restarted with a new token. Open the URL that `resilient dashboard` printed.";

// The token stays in the address. Links change only the fragment, so a reload or a new tab keeps it.
const headers = {Authorization: `Bearer ${new URLSearchParams(location.search).get("token")}`};

const main = document.querySelector("main"), banner = document.getElementById("trouble");

// The server's last answer for the present page: a `job`, its earlier `run`, or the list if `job` is
// empty. Going to another job or run drops the answer.
let known = null;
// The last request for a node's stacks or a rank's output, with its `answer` once that has come.
let query = null;

function route() {
  const parameters = new URLSearchParams(location.hash.slice(1));
  const job = parameters.has("jobs") ? "" : parameters.get("job") || document.body.dataset.defaultJob;
  return {job, node: job && parameters.get("node"), run: job && parameters.get("run")};
}

function currentPage() {
  const {job, run, state} = known, {node} = route();
  if (!state) return emptyPage(job);
  if (!job) return jobsPage(state);
  if (run) return earlierRunPage(state);
  return node ? nodePage(state, node, query) : jobPage(state);
}

function pathFor({job, run}) {
  if (!job) return "jobs";
  return run ? "run?" + new URLSearchParams({job, run}) : "state?" + new URLSearchParams({job});
}

function draw() {
  const {job, state, trouble, heardAt} = known, page = currentPage();
  update(main, h("main", {class: trouble ? "stale" : ""}, page.body));
  document.title = trouble ? `not live: ${job || "Jobs"}` : page.title;
  const text = trouble ? `Not live: ${trouble}${state ? ` This is from ${clock(heardAt)}.` : ""}` : "";
  // A screen reader repeats the banner whenever its text is set.
  if (banner.textContent !== text) banner.textContent = text;
  banner.hidden = !trouble;
}

function ask(path) {
  return fetch(path, {headers, signal: AbortSignal.timeout?.(GIVE_UP_AFTER)})
    .then(response => response.status === 401 ? {error: OLD_TOKEN} : response.json())
    .catch(() => ({error: NO_ANSWER}));
}

// Only a click calls an agent, so that an open page costs the job nothing.
async function askAgent({ask: kind, rank}) {
  const {job, node} = route(), asked = query = {kind};
  draw();
  asked.answer = await ask(`${kind}?` + new URLSearchParams(rank ? {job, rank} : {job, node}));
  draw();
}

async function follow(subject) {
  const learn = news => {
    Object.assign(subject, news);
    if (subject === known) draw();
  };
  while (subject === known) {
    const late = setTimeout(learn, LATE_AFTER, {trouble: NO_ANSWER});
    const answer = await ask(pathFor(subject));
    clearTimeout(late);
    learn(answer.error ? {trouble: answer.error} : {trouble: "", state: answer, heardAt: Date.now() / 1000});
    if (subject.run && !answer.error) return;  // An earlier run never changes.
    await new Promise(resolve => setTimeout(resolve, ASK_EVERY));
  }
}

function navigate() {
  const {job, run} = route();
  if (job !== known?.job || run !== known.run) follow(known = {job, run});
  query = null;
  main.replaceChildren();
  draw();
  scrollTo(0, 0);
}

addEventListener("hashchange", navigate);
addEventListener("click", ({target}) => target.dataset?.ask && askAgent(target.dataset));
addEventListener("submit", event => {
  event.preventDefault();
  location.hash = href(known.job, new FormData(event.target).get("node").trim());
});
navigate();
