"use strict";
// Text from the cluster enters the page only as text nodes, and never as a class, an id or a selector.

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const jobs = new Map(data.jobs.map((job) => [job.id, job]));
// Shades are assigned in turn, in the order of the map, so that neighbouring jobs differ.
const heldNpus = data.nodes.flatMap((node) => node.npus).filter((npu) => npu.use === "job");
const shades = new Map([...new Set(heldNpus.map((npu) => npu.job))].map((id, place) => [id, `shade-${place % 3}`]));
const MOST_ZOOMED_NODES = 64;
const RACK_ROWS = 8;
const HINT = "Pick a node, a problem, a job or a count.";
const STEPS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
const labels = new Map(data.labels);
const narrow = matchMedia("(max-width: 860px)"); // As in the style sheet, where the lists and the map scroll together.

const cells = new Map(); // From each node to its button.
const nodeOf = new WeakMap();
const tabStops = new Map(); // From the map and each list to the one button in it that Tab stops at.
let zoomed = data.nodes.length <= MOST_ZOOMED_NODES;
let highlight = null; // {words, node(node), npu(npu)?, button?}
let lit = []; // The highlighted nodes, in the order of the map.
let chosen = null;

function make(tag, classes, ...children) {
  const element = document.createElement(tag);
  element.className = classes;
  element.append(...children.filter(Boolean));
  return element;
}

function button(classes, action, ...children) {
  const element = make("button", classes, ...children);
  element.addEventListener("click", () => action(element));
  return element;
}

const number = (count) => count.toLocaleString("en");
const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
const joined = (...parts) => parts.filter(Boolean).join(" · ");
const mark = (kind) =>
  Object.assign(make("span", `mark ${kind}`, data.troubles[kind].mark), { title: data.troubles[kind].words });
const podsOf = (npu) => (npu.pod === null ? (npu.shares?.pods ?? []) : [npu.pod]);
const colour = (npu) => `${npu.use} ${shades.get(npu.job) ?? ""}`;

function setTabStop(group, element) {
  tabStops.get(group)?.setAttribute("tabindex", -1);
  element?.setAttribute("tabindex", 0);
  tabStops.set(group, element);
}

// Splits a list wherever the key changes.
function runs(items, key) {
  const found = [];
  items.forEach((item, place) => {
    if (place === 0 || key(item) !== key(items[place - 1])) found.push([]);
    found.at(-1).push(item);
  });
  return found;
}

// The map

function drawMap() {
  byId("map").classList.toggle("zoomed", zoomed);
  byId("zoom").setAttribute("aria-pressed", zoomed);
  byId("map").replaceChildren(...runs(data.nodes, (node) => node.super_pod).map(drawSuperPod));
  paint();
  markChosen();
}

function drawSuperPod(nodes) {
  const npus = nodes.flatMap((node) => node.npus);
  const free = npus.filter((npu) => npu.use === "free").length;
  const name = nodes[0].super_pod === null ? "In no super pod" : `Super pod ${nodes[0].super_pod}`;
  const size = joined(counted(nodes.length, "node"), `${number(free)} of ${counted(npus.length, "NPU")} free`);
  const racks = runs(nodes, (node) => node.rack);
  return make(
    "section",
    "super-pod",
    make("div", "row", make("h2", "", name), make("span", "muted", size)),
    make("div", "racks", ...racks.map((members) => drawRack(members, racks.length === 1))),
  );
}

function drawRack(nodes, alone) {
  const { rack } = nodes[0];
  const grid = make("div", "rack", ...nodes.map(drawNode));
  grid.style.setProperty("--rows", Math.min(nodes.length, RACK_ROWS));
  const name = rack === null ? !alone && "No rack" : `${zoomed ? "Rack " : ""}${rack}`;
  const loose = rack === null || nodes.length > 2 * RACK_ROWS || (alone && zoomed);
  return make("div", loose ? "loose" : "", name && make("span", "rack-name", name), grid);
}

function drawNode(node) {
  // The overview has one element for each run of like NPUs, which keeps large clusters quick.
  const parts = (zoomed ? node.npus.map((npu) => [npu]) : runs(node.npus, colour)).map((run) => {
    const part = make("span", `npu ${colour(run[0])}`, zoomed && data.troubles[run[0].use]?.mark);
    part.style.flexGrow = run.length;
    return part;
  });
  const worst = node.problems[0]?.kind;
  const npus = make("span", parts.length ? "npus" : "npus unavailable", ...parts);
  const name = zoomed && make("span", "name", labels.get(node.name));
  const cell = make("button", "node", name, npus, worst && mark(worst));
  const free = node.npus.filter((npu) => npu.use === "free").length;
  cell.setAttribute("aria-label", joined(node.name, `${free} free`, worst && data.troubles[worst].words));
  cell.tabIndex = -1;
  cells.set(node, cell);
  nodeOf.set(cell, node);
  return cell;
}

function paint() {
  const bright = new Set(highlight ? lit : data.nodes);
  for (const [node, cell] of cells) {
    cell.classList.toggle("dim", !bright.has(node));
    if (!zoomed) continue;
    const wanted = bright.has(node) && highlight?.npu;
    node.npus.forEach((npu, place) => {
      cell.children[1].children[place].classList.toggle("dim", Boolean(wanted && !wanted(npu)));
    });
  }
  byId("map").classList.toggle("picked", Boolean(highlight));
}

function markChosen() {
  byId("map").querySelector(".chosen")?.classList.remove("chosen");
  cells.get(chosen)?.classList.add("chosen");
  setTabStop(byId("map"), cells.get(chosen ?? lit[0] ?? data.nodes[0]));
  const place = lit.length > 1 && lit.includes(chosen) ? `${number(lit.indexOf(chosen) + 1)} of ` : "";
  const keys = lit.length > 1 ? "Arrow keys step, and Esc clears." : "Esc clears.";
  byId("status").textContent = highlight ? `${highlight.words}: ${place}${counted(lit.length, "node")}. ${keys}` : HINT;
  byId("previous").hidden = byId("next").hidden = !lit.length;
}

// Highlights and details

const byNpu = (words, npu) => ({ words, npu, node: (node) => node.npus.some(npu) });
const reveal = (element) => element?.scrollIntoView({ block: "nearest" });

// Highlights nodes. If there is only one, its details are shown, and otherwise those in `parts`.
function light(next, parts) {
  highlight?.button?.setAttribute("aria-pressed", false);
  highlight = next;
  highlight?.button?.setAttribute("aria-pressed", true);
  lit = highlight ? data.nodes.filter(highlight.node) : [];
  byId("partial").hidden = true;
  paint();
  choose(lit.length === 1 && !parts ? lit[0] : null, parts);
  if (!narrow.matches) reveal(cells.get(lit[0]));
}

// A button that switches a highlight on and off. `describe` may give it details of its own.
function toggle(wanted, children, describe) {
  const press = (self) => {
    if (highlight?.button === self) search();
    else light({ ...wanted, button: self }, describe?.());
    reveal(self); // The details have taken some of the room.
  };
  const element = button("", press, ...children);
  element.setAttribute("aria-pressed", false);
  return element;
}

function choose(node, others) {
  const parts = node ? describeNode(node) : others;
  chosen = node;
  byId("tip").hidden = true;
  byId("details").hidden = !parts;
  byId("details").replaceChildren(...(parts ? [button("close", close, "Close"), ...parts] : []));
  markChosen();
}

function visit(node, focus = true) {
  choose(node);
  reveal(cells.get(node));
  if (focus) cells.get(node).focus({ preventScroll: true });
}

// Goes to the next (1) or previous (-1) highlighted node, and round at the ends.
function step(direction, focus) {
  if (!lit.length) return;
  const place = lit.indexOf(chosen);
  visit(lit.at(place < 0 ? Math.min(direction, 0) : (place + direction) % lit.length), focus);
}

function close() {
  (cells.get(chosen) ?? highlight?.button ?? byId("search")).focus({ preventScroll: true });
  choose(null);
}

function clear() {
  if (document.activeElement.closest("#details, #stepper")) close();
  byId("search").value = "";
  search();
}

function describeNode(node) {
  const place = joined(
    node.super_pod !== null && `super pod ${node.super_pod}`,
    node.rack !== null && `rack ${node.rack}`,
    node.product,
  );
  const problems = node.problems.map(({ kind, message }) =>
    make("p", "line", mark(kind), make("span", "grow", make("b", "", `${data.troubles[kind].words} `), message)),
  );
  const npus = runs(node.npus, (npu) => joined(npu.use, npu.job, npu.pod, npu.shares && `${npu.id}`)).map(describeNpus);
  return [make("h2", "", node.name), make("p", "muted", place), ...problems, ...npus];
}

function describeNpus(run) {
  const { id, use, job, shares } = run[0];
  const ids = make("b", "", run.length === 1 ? `npu-${id} ` : `npu-${id} to ${run.at(-1).id} `);
  const words = { job: "", other_pod: "outside any job ", planned: "planned for " }[use] ?? `${data.uses[use]} `;
  const owner = jobs.has(job) ? button("link", () => pickJob(jobs.get(job)), job) : job;
  const inUse = shares && make("div", "", `${shares.pods.length} of ${shares.total} shares in use`);
  const pods = podsOf(run[0]).map((pod) => make("div", "muted", `pod ${pod}`));
  const text = make("span", "grow", ids, words, owner, inUse, ...pods);
  return make("p", "line", make("span", `swatch ${colour(run[0])}`), text);
}

function describeProblem({ problem, nodes }) {
  const title = `${counted(nodes.length, "node")}: ${data.troubles[problem.kind].words}`;
  return [make("h2", "", title), make("p", "", problem.message), make("p", "muted lines", nodes.join("\n"))];
}

function describeJob(job) {
  const size = joined(
    counted(job.pods, "pod"),
    `${counted(job.npus, "NPU")} held`,
    `${number(job.planned_npus)} planned`,
    counted(job.nodes, "node"),
    job.racks && counted(job.racks, "rack"),
  );
  return [
    make("h2", "", job.id),
    make("p", "muted", joined(`${job.kind} ${job.workload}`, size)),
    make("p", "", make("b", "", `${joined(job.phase, job.reason)} `), job.message),
  ];
}

function pickJob(job) {
  clear();
  job.button.click();
  job.button.focus();
}

// The header and the lists

function drawTotals() {
  const { super_pods, racks, nodes, npus, npus_by_use, nodes_by_problem } = data.totals;
  const places = joined(super_pods && counted(super_pods, "super pod"), racks && counted(racks, "rack"));
  byId("size").textContent = joined(places, counted(nodes, "node"), counted(npus, "NPU"));
  byId("source").textContent = data.source;
  byId("filtered").hidden = !data.filtered;
  byId("filtered").textContent = `${data.filtered} The counts and the search cover only these.`;
  if (data.filtered) document.title += " (filtered)";
  const chip = (wanted, sign, count, words) =>
    Object.assign(toggle(wanted, [sign, `${number(count)} ${words}`]), { disabled: !count });
  for (const [use, count] of Object.entries(npus_by_use)) {
    if (use === "shared" && !count) continue;
    if (count) byId("bar").appendChild(make("span", use)).style.flexGrow = count;
    const wanted = byNpu(`NPUs ${data.uses[use]}`, (npu) => npu.use === use);
    byId("uses").append(chip(wanted, make("span", `swatch ${use}`), count, data.uses[use]));
  }
  for (const [kind, count] of Object.entries(nodes_by_problem)) {
    const { words } = data.troubles[kind];
    const wanted = { words, node: (node) => node.problems.some((problem) => problem.kind === kind) };
    byId("troubles").append(chip(wanted, mark(kind), count, words));
  }
}

function drawJobs() {
  const troubles = new Map(data.jobs.map((job) => [job.id, new Set()]));
  for (const { problems, npus } of data.nodes.filter((node) => node.problems.length)) {
    for (const npu of npus) troubles.get(npu.job)?.add(problems[0].kind);
  }
  // Those that are not running come first.
  data.jobs.sort((a, b) => (a.phase === "Ready") - (b.phase === "Ready"));
  for (const job of data.jobs) {
    const use = job.npus ? `job ${shades.get(job.id) ?? ""}` : job.planned_npus ? "planned" : "free";
    const wanted = byNpu(job.id, (npu) => npu.job === job.id);
    const worst = Object.keys(data.troubles).find((kind) => troubles.get(job.id).has(kind));
    const name = make("span", "grow", job.id);
    const row = [make("span", `swatch ${use}`), name, worst && mark(worst), make("span", "muted", jobState(job))];
    job.button = byId("jobs").appendChild(toggle(wanted, row, () => describeJob(job)));
    job.button.tabIndex = -1;
  }
}

function drawProblems() {
  for (const entry of data.problems) {
    const { problem, nodes } = entry;
    const names = new Set(nodes);
    entry.where = make("b", "");
    const row = [mark(problem.kind), make("span", "grow", entry.where, problem.message)];
    const wanted = { words: data.troubles[problem.kind].words, node: (node) => names.has(node.name) };
    entry.button = byId("problems").appendChild(toggle(wanted, row, () => nodes.length > 1 && describeProblem(entry)));
    entry.button.tabIndex = -1;
  }
}

function filterList(id, title, entries, wanted) {
  for (const entry of entries) entry.button.hidden = !wanted(entry);
  const shown = entries.filter((entry) => !entry.button.hidden);
  const part = shown.length < entries.length ? `${number(shown.length)} of ` : "";
  byId(`${id}-title`).textContent = `${title} (${part}${number(entries.length)})`;
  setTabStop(byId(id), shown[0]?.button);
}

// The search. A match is a highlight that also says which jobs and problems match by their own text.

const jobState = (job) => (job.phase === "Ready" ? counted(job.npus, "NPU") : job.reason || job.phase);
const withoutNamespace = (id) => id.slice(id.indexOf("/") + 1);
// With --namespace, other namespaces' jobs are on the map but not in the list.
const jobNames = new Map([...[...shades.keys()].map((id) => [id, [withoutNamespace(id)]]), ...data.job_names]);

// Finds what has exactly this name: a job as `--job` would, or else a node, or else a pod.
function exactMatch(text) {
  const is = (name) => name.toLowerCase() === text;
  let ids = [...jobNames.keys()].filter(is);
  if (!ids.length) ids = [...jobNames.keys()].filter((id) => jobNames.get(id).includes(text));
  if (ids.length) {
    const named = new Set(ids);
    const words = ids.length === 1 ? `Job ${ids[0]}` : `${counted(ids.length, "job")} named “${text}”`;
    return { ...byNpu(words, (npu) => named.has(npu.job)), job: (job) => named.has(job.id), onlyJobs: true };
  }
  const node = ({ name }) => is(name) || is(labels.get(name));
  const pod = (npu) => podsOf(npu).some((name) => is(name) || is(withoutNamespace(name)));
  return [{ words: `Node ${text}`, node }, byNpu(`Pod ${text}`, pod)].find((match) => data.nodes.some(match.node));
}

function partialMatch(text) {
  const has = (value) => Boolean(value?.toLowerCase().includes(text));
  const code = text.replace(/^0x(?=[0-9a-f]+$)/, ""); // Fault codes are stored without the 0x that logs give them.
  const problem = ({ kind, message }) => has(data.troubles[kind].words) || message.toLowerCase().includes(code);
  const job = ({ id, phase, reason }) => has(id) || has(phase) || has(reason);
  const ids = new Set(data.jobs.filter(job).map(({ id }) => id));
  const held = (npu) => ids.has(npu.job) || has(npu.job) || podsOf(npu).some(has);
  const named = (node) => has(node.name) || node.npus.some(held);
  const node = (node) => named(node) || node.problems.some(problem);
  return { words: `Matching “${text}”`, node, named, job, problem };
}

function startSearch() {
  byId("search").focus();
  byId("search").select();
}

function search(exactly = true) {
  const text = byId("search").value.trim().toLowerCase();
  const partial = text ? partialMatch(text) : null;
  const match = (text && exactly && exactMatch(text)) || partial;
  const found = match?.onlyJobs ? data.jobs.filter(match.job) : [];
  light(match, found.length === 1 && describeJob(found[0]));
  filterLists(match);
  if (match === partial) return;
  const more = data.nodes.filter((node) => partial.node(node) && !match.node(node)).length;
  byId("partial").hidden = !more;
  byId("partial").textContent = `Show partial matches (${number(more)})`;
}

// Keeps the jobs and problems that match, and those of the nodes that were found.
function filterLists(match) {
  const present = new Set(match?.onlyJobs ? [] : lit.flatMap((node) => node.npus.map((npu) => npu.job)));
  filterList("jobs", "Jobs", data.jobs, (job) => !match || match.job?.(job) || present.has(job.id));
  const names = new Set(lit.filter(match?.named ?? Boolean).map((node) => node.name));
  filterList("problems", "Problems", data.problems, ({ problem, nodes, where }) => {
    const found = nodes.find((name) => names.has(name));
    const label = `${found ?? nodes[0]} ${nodes.length > 1 ? `and ${number(nodes.length - 1)} more ` : ""}`;
    if (where.textContent !== label) where.textContent = label;
    return !match || found || match.problem?.(problem);
  });
}

// Pointer and keys

function showTip(cell) {
  const tip = byId("tip");
  tip.hidden = !nodeOf.has(cell) || nodeOf.get(cell) === chosen;
  if (tip.hidden) return;
  tip.replaceChildren(...describeNode(nodeOf.get(cell)));
  const { left, right, top } = cell.getBoundingClientRect();
  const x = right + tip.offsetWidth + 16 < innerWidth ? right + 8 : left - tip.offsetWidth - 8;
  tip.style.left = `${Math.max(x, 0)}px`;
  tip.style.top = `${Math.max(Math.min(top, innerHeight - tip.offsetHeight - 8), 0)}px`;
}

// The nearest of some elements in a direction, where a step sideways counts several times.
function nearest(element, others, [dx, dy]) {
  const from = element.getBoundingClientRect();
  let best = { cost: Infinity };
  for (const other of others) {
    const { x, y } = other.getBoundingClientRect();
    const ahead = (x - from.x) * dx + (y - from.y) * dy;
    const cost = ahead + 8 * Math.abs((x - from.x) * dy + (y - from.y) * dx);
    if (ahead > 1 && cost < best.cost) best = { other, cost };
  }
  return best.other;
}

// Only two super pods are measured, since measuring one that is out of view makes the browser lay it out.
function neighbour(cell, direction) {
  const here = cell.closest(".super-pod");
  const there = nearest(here, byId("map").children, direction);
  const others = [here, there].flatMap((superPod) => [...(superPod?.querySelectorAll(".node") ?? [])]);
  return nearest(cell, others, direction) ?? cell;
}

// Moves the focus to the next (1) or previous (-1) row of a list.
function moveInList(row, direction) {
  const rows = [...row.parentElement.children].filter((other) => !other.hidden);
  rows[rows.indexOf(row) + direction]?.focus();
}

// Returns what a key does where the focus is, or nothing if the key is left to the browser.
function actionOf({ key, shiftKey, target }) {
  const [dx, dy] = STEPS[key] ?? [0, 0];
  if (key === "Escape") return clear;
  if (key === "/" && !target.value) return startSearch; // Also in the empty search field, where Esc leaves the focus.
  if (target === byId("search")) {
    const direction = key === "Enter" ? (shiftKey ? -1 : 1) : dy;
    return direction && (() => step(direction, false));
  }
  if (dy && target.matches(".list > button")) return () => moveInList(target, dy);
  if (dy && target.closest("#details")) return null; // Long details scroll.
  const direction = { n: 1, p: -1, N: -1 }[key] ?? dx + dy;
  if (direction && lit.length) return () => step(direction);
  if (STEPS[key] && nodeOf.has(target)) return () => visit(nodeOf.get(neighbour(target, STEPS[key])));
}

function listen() {
  const map = byId("map");
  // A move, and not pointerover, which also fires when a key scrolls the map under a pointer that rests.
  map.addEventListener("pointermove", ({ target }) => showTip(target.closest(".node")));
  for (const type of ["pointerleave", "wheel"]) map.addEventListener(type, () => showTip(null), { passive: true });
  map.addEventListener("click", ({ target }) => {
    const node = nodeOf.get(target.closest(".node"));
    if (node) visit(node);
    else choose(null);
  });
  for (const list of document.querySelectorAll(".list")) {
    list.addEventListener("focusin", ({ target }) => target !== list && setTabStop(list, target));
  }
  document.addEventListener("keydown", (event) => {
    const action = !(event.ctrlKey || event.metaKey || event.altKey || event.isComposing) && actionOf(event);
    if (!action) return;
    event.preventDefault();
    action();
  });
  byId("search").addEventListener("input", () => search());
  byId("partial").addEventListener("click", () => {
    search(false);
    byId("next").focus();
  });
  byId("previous").addEventListener("click", () => step(-1, false));
  byId("next").addEventListener("click", () => step(1, false));
  byId("zoom").addEventListener("click", () => {
    zoomed = !zoomed;
    drawMap();
    cells.get(chosen ?? lit[0])?.scrollIntoView({ block: "center" });
  });
  byId("theme").addEventListener("click", () => {
    const { dataset } = document.documentElement;
    const dark = dataset.theme ? dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
    dataset.theme = dark ? "light" : "dark";
  });
}

drawTotals();
drawJobs();
drawProblems();
drawMap();
filterLists(null);
listen();
