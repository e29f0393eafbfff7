// The connection, the page's state, and what the controls do.

import { sides } from "./canaries.js";
import { charts } from "./charts.js";
import { replicas, store } from "./cluster.js";
import { decisions } from "./decisions.js";
import { button, byId, clock, fitTables, h, plural, show } from "./dom.js";
import { explanation } from "./explanation.js";
import { findings, pools, sources, workers } from "./fleet.js";
import { waiting, workingSets } from "./pressure.js";
import { focusCard, hasJustMoved, isChoosingIn, steadily } from "./steady.js";
import { crashes, crashHistory, tree } from "./supervision.js";
import { usage } from "./usage.js";
import { drainWarning, restartWarning } from "./warnings.js";

const PROTOCOL_VERSION = 5;
const BAD_TOKEN = 4401;
const TOO_MANY_PAGES = 4429;
const SILENCE_MS = 15000;
const UNSEEN_MS = 10000; // the longest that a board takes to show a change
const FOLLOW_MS = 1000;
const SLOW_MS = 500;
const LONGEST_TOKEN = 4096;
const PAUSED = "Paused while you choose";
const THEMES = ["auto", "light", "dark"];

const view = {};
const drainedAt = new Map(); // by URL, until the board shows it
let token = sessionStorage.getItem("token") ?? "";
let socket, board, pointer, watchdog, toastTimer, opener, confirmed, listedNotable;
let shownFinding; // the subject of the finding whose "Show" has set the workers' filter
let failures = 0;
let openings = 0; // of the dialog

function connect() {
  if (token.length > LONGEST_TOKEN) return askForToken(); // the router would only hang up
  const url = new URL("dashboard/live", location.href);
  url.protocol = url.protocol.replace("http", "ws");
  socket = new WebSocket(url);
  socket.onopen = () => wish();
  socket.onmessage = ({ data }) => received(JSON.parse(data));
  socket.onclose = ({ code }) => lost(code);
  expectNews();
}

// A router that hangs, or a network that drops, closes nothing.
function expectNews() {
  clearTimeout(watchdog);
  watchdog = setTimeout(lost, SILENCE_MS);
}

function wish(change = {}, refresh = false) {
  Object.assign(view, change);
  if (socket.readyState === WebSocket.OPEN) socket.send(JSON.stringify({ token, view, refresh }));
}

function received(message) {
  if (message.version !== PROTOCOL_VERSION) return location.reload();
  [board, failures] = [message, 0];
  expectNews();
  setLink("good", "Live");
  steadily(() => {
    byId("board").hidden = false;
    byId("login").hidden = byId("offline").hidden = true;
    render();
  });
}

function lost(code) {
  clearTimeout(watchdog);
  socket.onopen = socket.onmessage = socket.onclose = null;
  socket.close();
  if (code === BAD_TOKEN) return askForToken();
  setLink("bad", "Disconnected");
  if (confirmed) byId("dialog").close(); // what it warns of may no longer be true
  if (board) {
    board.stale = true;
    render();
  }
  document.title = "Disconnected · warmroute";
  const stopped = board?.findings.some((finding) => finding.cause === "shutting_down");
  const silence = stopped ? "The router has shut down." : "The router does not answer.";
  const cause = code === TOO_MANY_PAGES ? "Too many dashboards are open." : silence;
  show(byId("offline"), `${cause} Reconnecting…`, board && ` This is how things stood at ${clock(board.now)}.`);
  byId("offline").hidden = false;
  setTimeout(connect, Math.min(5000, 250 * 2 ** failures++));
}

function setLink(tone, text) {
  byId("link").className = `pill ${tone}`;
  show(byId("link"), text);
  document.body.classList.toggle("stale", tone !== "good");
}

function askForToken() {
  setLink("grey", "Signed out");
  document.title = "Sign in · warmroute";
  show(byId("login-error"), token && "That token was not accepted.");
  sessionStorage.removeItem("token");
  board = null;
  show(byId("facts"));
  for (const id of ["board", "offline", "sign-out", "read-only"]) byId(id).hidden = true;
  byId("login").hidden = false;
  byId("dialog").close();
  byId("token").focus();
}

function render() {
  document.title = `${board.headline} · warmroute`;
  if (shownFinding && !board.findings.some(({ subject }) => subject === shownFinding)) filterWorkers("");
  byId("sign-out").hidden = !token;
  byId("read-only").hidden = board.may_change;
  const { models, workers: size } = board.fleet;
  show(byId("facts"), `${plural(models, "model")} · ${plural(size, "worker")} · policy ${board.policy}`);
  show(byId("findings"), findings(board));
  show(byId("charts"), charts(board.points, pointer));
  byId("pressure").hidden = !board.pressure?.models.length;
  show(byId("working-sets"), board.pressure && workingSets(board.pressure));
  const holds = standsStill(byId("waiting"));
  show(byId("waiting-paused"), holds && PAUSED);
  if (!holds) show(byId("waiting"), board.pressure && waiting(board.pressure));
  // It never shrinks, or the buttons below would jump as requests come and go.
  byId("waiting").style.minHeight = `${byId("waiting").offsetHeight}px`;
  show(byId("pools"), pools(board));
  show(byId("workers"), workers(board));
  byId("discovery").hidden = !board.sources.length;
  show(byId("sources"), sources(board.sources));
  byId("canaries").hidden = !board.sides.length;
  show(byId("sides"), sides(board.sides));
  byId("usage").hidden = !board.usage;
  show(byId("tokens"), board.usage && usage(board.usage));
  byId("cluster").hidden = !board.cluster;
  show(byId("store"), board.cluster && store(board.cluster));
  show(byId("replicas"), board.cluster && replicas(board.cluster));
  show(byId("actors"), tree(board));
  show(byId("crashes"), crashes(board));
  const paused = standsStill(byId("decisions")) && listedNotable === board.view.notable;
  listedNotable = board.view.notable;
  show(byId("paused"), paused && PAUSED);
  if (!paused) show(byId("decisions"), decisions(board.decisions, listedNotable));
  fitTables();
}

// Rows must not slide away from someone who is choosing one, or who will come back from its dialog.
const standsStill = (list) => (byId("dialog").open ? list.contains(opener?.element) : isChoosingIn(list));

async function call(method, path, body) {
  const response = await fetch(path, {
    method,
    headers: token ? { authorization: `Bearer ${token}` } : {},
    body: body && JSON.stringify(body),
    signal: AbortSignal.timeout(SILENCE_MS),
  });
  const answer = await response.json();
  if (!response.ok) throw new Error(answer.error.message);
  return answer;
}

async function change(method, path, body, done) {
  await call(method, path, body);
  toast(done);
  wish({}, true);
}

function toast(text, ms = 5000) {
  show(byId("toast"), h("span", text));
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => show(byId("toast")), ms);
}

function openDialog(title, content) {
  const dialog = byId("dialog");
  openings++;
  show(byId("dialog-title"), title);
  show(byId("dialog-body"), content);
  byId("dialog-body").classList.remove("stacked");
  dialog.classList.toggle("question", Boolean(confirmed));
  show(byId("toast"));
  if (!dialog.open) dialog.showModal();
  dialog.scrollTop = 0;
  fitTables();
}

/** Makes the change at once if there is no `warning`, and otherwise asks first. */
function askFirst(warning, verb, subject, makeChange) {
  if (!warning) return makeChange();
  confirmed = makeChange;
  openDialog(`${verb} ${subject}?`, [h("p", warning),
    h("div.answers", button("cancel", "close", null, "Cancel"), button("danger.changes", "confirm", null, verb))]);
  byId("dialog").querySelector(".cancel").focus();
}

// By URL, since an id may be another worker's after a restart.
const patchWorker = (url, fields, done) => change("PATCH", `workers?url=${encodeURIComponent(url)}`, fields, done);

function drain(url, moving = false) {
  const { rows } = board.workers;
  for (const [each, at] of drainedAt) {
    if (performance.now() - at > UNSEEN_MS || rows.some((row) => row.url === each && row.draining)) drainedAt.delete(each);
  }
  const warning = drainWarning(rows.find((row) => row.url === url), drainedAt.size, board.cluster);
  return askFirst(warning, moving ? "Drain and move" : "Drain", url, () => {
    drainedAt.set(url, performance.now());
    return patchWorker(url, { draining: true, moving }, `${url} gets no new requests${moving ? ", and its streams move" : ""}.`);
  });
}

function filterWorkers(search) {
  shownFinding = null;
  if (byId("worker-search").value !== search) byId("worker-search").value = search;
  wish({ worker_search: search, worker_page: 0 });
}

function setTheme(theme) {
  document.documentElement.dataset.theme = theme;
  localStorage.setItem("theme", theme);
  show(byId("theme"), `Theme: ${theme}`);
}

const actions = {
  drain,
  drainAndMove: (url) => drain(url, true),
  move: (url) => patchWorker(url, { moving: true }, `The streams of ${url} move.`),
  endRequest(value) {
    const [id, handle] = value.split(" ");
    return askFirst("Its client gets an error, and the engine stops working on it.", "End", `request ${id}`, () =>
      change("DELETE", `requests?${new URLSearchParams({ request_id: id, handle })}`, undefined, `Request ${id} is ended.`));
  },
  resume(url) {
    drainedAt.delete(url);
    return patchWorker(url, { draining: false }, `${url} is resumed.`);
  },
  restart: (name) => askFirst(restartWarning(name), "Restart", name,
    () => change("POST", "supervisor/restart", { name }, `Restarting ${name}.`)),
  startNow: (name) => change("POST", "supervisor/restart", { name }, `Starting ${name} now.`),
  confirm() {
    const makeChange = confirmed;
    byId("dialog").close();
    return makeChange();
  },
  signOut() {
    sessionStorage.removeItem("token");
    location.reload(); // which leaves nothing of the board behind
  },
  workerPage: (page) => wish({ worker_page: +page }),
  actorPage: (page) => wish({ actor_page: +page }),
  openGroup: (kind) => wish({ actor_kind: kind, actor_page: 0 }),
  close: () => byId("dialog").close(),
  theme: () => setTheme(THEMES[(THEMES.indexOf(localStorage.getItem("theme")) + 1) % THEMES.length]),
  findWorkers(search) {
    filterWorkers(search);
    byId("worker-search").focus({ preventScroll: true });
    byId("worker-search").closest("section").scrollIntoView();
  },
  showFinding(subject) {
    actions.findWorkers(subject);
    shownFinding = subject;
  },
  async showCrashes(name) {
    const found = await call("GET", `supervisor/crashes?actor=${encodeURIComponent(name)}`);
    openDialog(`Crashes and restarts of ${name}`, crashHistory(found.crashes));
  },
  async explain(id) {
    if (!id) return toast("Enter a request id: the x-request-id of a response.");
    const ask = () => call("GET", `explanations?request_id=${encodeURIComponent(id)}`);
    const found = await ask();
    openDialog(`Request ${id}`, explanation(found, board));
    follow(found, ask);
  },
};

/** Keeps the dialog's explanation up to date, for as long as its request is open. */
async function follow(found, ask) {
  const opening = openings;
  const isShown = () => opening === openings && byId("dialog").open;
  while (isShown() && (found.open.length || found.waiting)) {
    await new Promise((resolve) => setTimeout(resolve, FOLLOW_MS));
    found = await ask().catch(() => found);
    if (isShown()) show(byId("dialog-body"), explanation(found, board));
  }
}

async function act(action, value, element) {
  if (!byId("dialog").open) opener = { element, card: element.closest("main > section") };
  const slow = setTimeout(() => toast("Waiting for the router to answer…", SILENCE_MS), SLOW_MS);
  try {
    await actions[action](value);
  } catch (error) {
    const silence = "The router did not answer. It may yet do that, so look before you try again.";
    toast(error.name === "TimeoutError" ? silence : `That failed: ${error.message}`);
  } finally {
    clearTimeout(slow);
  }
}

// `detail` counts a pointer's quick clicks, and is 0 for the keyboard.
document.addEventListener("click", ({ target, detail, pointerType }) => {
  const control = target.closest("[data-action]:not([aria-disabled])");
  if (!control) return;
  const changes = control.matches(".changes");
  if (detail > 1 && (changes || control.closest("dialog"))) return;
  if ((changes || pointerType === "touch") && detail && hasJustMoved(control)) return toast("That row had just moved, so nothing was done. Click again.");
  act(control.dataset.action, control.dataset.value, control);
});
byId("dialog").onclose = () => {
  if (byId("dialog").open) return; // again, before this event came
  confirmed = null;
  if (!board) return;
  if (opener.element.isConnected) opener.element.focus({ preventScroll: true });
  else if (opener.card) focusCard(opener.card);
};
addEventListener("resize", () => {
  byId("waiting").style.minHeight = "";
  fitTables(true);
});
byId("decision-kind").onchange = ({ target }) => wish({ notable: target.value === "notable" });
byId("worker-search").oninput = ({ target }) => filterWorkers(target.value);
byId("actor-search").oninput = ({ target }) => wish({ actor_search: target.value, actor_page: 0 });
byId("lookup").onsubmit = (event) => {
  event.preventDefault();
  act("explain", byId("request-id").value.trim(), byId("request-id"));
};
byId("login").onsubmit = (event) => {
  event.preventDefault();
  token = byId("token").value.trim();
  sessionStorage.setItem("token", token);
  byId("login").reset();
  byId("login").hidden = true;
  connect();
};
byId("charts").onpointermove = byId("charts").onpointerleave = ({ type, target, clientX }) => {
  const box = type === "pointermove" && target.closest("svg")?.getBoundingClientRect();
  pointer = box ? (clientX - box.left) / box.width : null;
  show(byId("charts"), charts(board.points, pointer));
};

// The router prints an address with its own token, which should not stay in the address bar.
const linked = new URLSearchParams(location.hash.slice(1)).get("token");
if (linked) {
  sessionStorage.setItem("token", (token = linked));
  history.replaceState(null, "", location.pathname);
}
setTheme(localStorage.getItem("theme") ?? "auto");
connect();
