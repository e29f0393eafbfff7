// The connection, the page's state, and what the controls do.

import { sides } from "./canaries.js";
import { charts } from "./charts.js";
import { replicas, store } from "./cluster.js";
import { decisions, explanation } from "./decisions.js";
import { byId, clock, h, plural, show } from "./dom.js";
import { headline, pools, findings, workers } from "./fleet.js";
import { waiting, workingSets } from "./pressure.js";
import { crashes, lastError, shownActors, tree } from "./supervision.js";
import { usage } from "./usage.js";

const PROTOCOL_VERSION = 1;
const BAD_TOKEN = 4401;
const TOO_MANY_PAGES = 4429;
const SILENCE_MS = 15000;
const THEMES = ["auto", "light", "dark"];

const view = {};
let token = sessionStorage.getItem("token") ?? "";
let socket, board, pointer, watchdog, toastTimer;
let failures = 0;

function connect() {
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
  byId("board").hidden = false;
  byId("login").hidden = byId("offline").hidden = true;
  render();
}

function lost(code) {
  clearTimeout(watchdog);
  socket.onopen = socket.onmessage = socket.onclose = null;
  socket.close();
  if (code === BAD_TOKEN) return askForToken();
  setLink("bad", "Disconnected");
  document.title = "Disconnected · warmroute";
  const cause = code === TOO_MANY_PAGES ? "Too many dashboards are open." : "The router does not answer.";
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
  byId("board").hidden = byId("offline").hidden = true;
  byId("login").hidden = false;
  byId("dialog").close();
  byId("token").focus();
}

function render() {
  document.title = `${headline(board).text} · warmroute`;
  const { models, workers: size } = board.fleet;
  show(byId("facts"), `${plural(models, "model")} · ${plural(size, "worker")} · policy ${board.policy}`);
  show(byId("findings"), findings(board));
  show(byId("charts"), charts(board.points, pointer));
  byId("pressure").hidden = !board.pressure?.models.length;
  show(byId("working-sets"), board.pressure && workingSets(board.pressure));
  show(byId("waiting"), board.pressure && waiting(board.pressure));
  // It never shrinks, or the buttons below would jump as requests come and go.
  byId("waiting").style.minHeight = `${byId("waiting").offsetHeight}px`;
  show(byId("pools"), pools(board));
  show(byId("workers"), workers(board));
  byId("canaries").hidden = !board.sides.length;
  show(byId("sides"), sides(board.sides));
  byId("usage").hidden = !board.usage;
  show(byId("tokens"), board.usage && usage(board.usage));
  byId("cluster").hidden = !board.cluster;
  show(byId("store"), board.cluster && store(board.cluster));
  show(byId("replicas"), board.cluster && replicas(board.cluster));
  show(byId("actors"), tree(board));
  show(byId("crashes"), crashes(board));
  // Rows must not slide away from under someone who is choosing one.
  const paused = byId("decisions").querySelector("table:hover, :focus-visible");
  show(byId("paused"), paused && "paused while you choose");
  if (!paused) show(byId("decisions"), decisions(board.decisions));
}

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

function toast(text) {
  show(byId("toast"), h("span", text));
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => show(byId("toast")), 5000);
}

function openDialog(title, content) {
  show(byId("dialog-title"), title);
  show(byId("dialog-body"), content);
  if (!byId("dialog").open) byId("dialog").showModal();
}

function setTheme(theme) {
  document.documentElement.dataset.theme = theme;
  localStorage.setItem("theme", theme);
  show(byId("theme"), `Theme: ${theme}`);
}

const actions = {
  drain: (id) => change("PATCH", `workers/${id}`, { draining: true }, `Worker ${id} gets no new requests.`),
  resume: (id) => change("PATCH", `workers/${id}`, { draining: false }, `Worker ${id} is resumed.`),
  restart: (name) => change("POST", "supervisor/restart", { name }, `Restarting ${name}.`),
  workerPage: (page) => wish({ worker_page: +page }),
  actorPage: (page) => wish({ actor_page: +page }),
  openGroup: (kind) => wish({ actor_kind: kind, actor_page: 0 }),
  close: () => byId("dialog").close(),
  theme: () => setTheme(THEMES[(THEMES.indexOf(localStorage.getItem("theme")) + 1) % THEMES.length]),
  findWorkers(search) {
    byId("worker-search").value = search;
    byId("worker-search").focus();
    wish({ worker_search: search, worker_page: 0 });
  },
  showError(name) {
    openDialog(`Last error of ${name}`, lastError(shownActors(board).find((actor) => actor.name === name)));
  },
  async explain(id) {
    const found = await call("GET", `explanations/${encodeURIComponent(id)}`);
    openDialog(`Request ${id}`, explanation(found));
  },
};

async function act(action, value) {
  try {
    await actions[action](value);
  } catch (error) {
    toast(`That failed: ${error.message}`);
  }
}

document.addEventListener("click", ({ target }) => {
  const control = target.closest("[data-action]:not([aria-disabled])");
  if (control) act(control.dataset.action, control.dataset.value);
});
byId("worker-search").oninput = ({ target }) => wish({ worker_search: target.value, worker_page: 0 });
byId("actor-search").oninput = ({ target }) => wish({ actor_search: target.value, actor_page: 0 });
byId("lookup").onsubmit = (event) => {
  event.preventDefault();
  act("explain", byId("request-id").value.trim());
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

setTheme(localStorage.getItem("theme") ?? "auto");
connect();
