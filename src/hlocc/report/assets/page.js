// The list of steps, and the two views of the chosen one. The address's fragment holds the choice, so Back works.

const byId = (id) => document.getElementById(id);
const DRIVER = -1;
const MOST_COLOURED = 150_000; // characters

function unpack(text) {
  const letters = atob(text);
  const bytes = new Uint8Array(letters.length).map((_, k) => letters.charCodeAt(k));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

const program = await unpack(byId("content").textContent);
const rows = program.rows;
const isTimed = Boolean(program.limits);
const costOf = (row) => (isTimed ? row.timing?.seconds : row.bytes) ?? 0;
const readers = rows.map(() => []);
rows.forEach((row, to) => row.inputs.forEach((input) => readers[input.from]?.push({ ...input, to })));

let chosen, view;
const choose = (step, nextView = view) => (location.hash = `${step}/${nextView}`);
const stepLink = (step) => element("a", { href: `#${step}/${view}` }, `step ${step}`);
const plural = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

// The header and the list

function showFacts() {
  const kernels = rows.filter((row) => row.kind === "kernel");
  const facts = {
    target: program.target,
    instructions: program.instructions.toLocaleString("en"),
    kernels: `${kernels.length.toLocaleString("en")} (${new Set(kernels.map((row) => row.functions[0])).size} distinct)`,
    ...Object.fromEntries(Object.entries(program.memory).map(([name, count]) => [name, bytesText(count)])),
    ...(isTimed && { time: timeText(rows.reduce((sum, row) => sum + costOf(row), 0)) }),
  };
  document.title = `${program.module} – hlocc explain`;
  byId("module").textContent = program.module;
  for (const [name, value] of Object.entries(facts)) {
    byId("facts").append(element("div", {}, element("dt", {}, name), element("dd", {}, value)));
  }
}

function stepItem(row, step, highestCost) {
  const cost = costOf(row);
  const attributes = { class: `step ${row.kind}`, role: "option", title: row.title, click: () => choose(step) };
  const share = { class: "cost", style: `--share: ${(100 * cost) / highestCost}%` };
  return element(
    "div",
    { ...attributes, style: `padding-left: ${GUTTER + 2 + 12 * row.depth}px` },
    element("span", { class: "faint" }, String(step)),
    element("span", { class: "what" }, row.title),
    cost && element("span", share, isTimed ? timeText(cost) : bytesText(cost)),
  );
}

function searchText(row) {
  const arrays = [...row.inputs, ...row.outputs, ...(row.nodes ?? [])];
  const words = arrays.map(({ name, shape, opcode }) => `${name} ${shape} ${opcode ?? ""}`);
  return [row.title, row.places, row.functions?.[0], words].flat().join(" ").toLowerCase();
}

const highestCost = greatest(rows.map(costOf));
const items = rows.map((row, step) => stepItem(row, step, highestCost));
const searchTexts = rows.map(searchText);
const flow = drawFlow(rows);
const memory = drawMemory(rows, program.arena, choose);
let listed = [];

function showSteps() {
  const words = byId("search").value.toLowerCase().split(/\s+/);
  const isSorted = byId("order").value === "cost";
  listed = [...rows.keys()].filter((step) => words.every((word) => searchTexts[step].includes(word)));
  if (isSorted) listed.sort((a, b) => costOf(rows[b]) - costOf(rows[a]));
  const isWhole = !isSorted && listed.length === rows.length;
  byId("steps").replaceChildren(
    element(
      "div",
      {},
      listed.map((step) => items[step]),
      isWhole && flow.node,
    ),
  );
  byId("steps-note").replaceChildren(
    `${isWhole ? "" : `${listed.length} of `}${plural(rows.length, "step")}, with `,
    `${isTimed ? "their time in one run" : "the bytes that a call moves"}. `,
    element("a", { href: `#${DRIVER}/code` }, "The driver"),
    " calls them.",
  );
}

// The fusion view

function arrayLine({ name, shape, bytes, home }) {
  const details = element("span", { class: "faint" }, ` ${shape}, ${bytesText(bytes)}, ${home}`);
  return element("div", {}, element("code", {}, name), details);
}

// One item for each step at the other end: the arrays that pass, and why the two are not one kernel.
function boundaryItems(arrays, end, preposition) {
  const groups = [...Map.groupBy(arrays, (array) => array[end] ?? Infinity)].sort(([a], [b]) => a - b);
  return groups.map(([step, group]) => {
    const reasons = [...new Set(group.map((array) => array.why))].join("; ");
    const boundary = rows[step] && element("p", {}, preposition, stepLink(step), `: ${reasons}.`);
    return element("div", { class: "item" }, group.map(arrayLine), boundary);
  });
}

function stageItem(stage, number) {
  const writes = stage.writes.map(({ name, leaves, why }) =>
    element("p", {}, element("code", {}, name), ` is stored${leaves ? "" : " for the tile"}: ${why}.`),
  );
  const swatch = element("span", { class: "swatch", style: hueOf(number) });
  return element("div", { class: "item" }, swatch, element("code", {}, element("b", {}, stage.title)), writes);
}

function fusionView(row, step) {
  const section = (title, note, items) =>
    items.length && [element("h3", {}, title, element("span", {}, ` ${note}`)), items];
  const isUnread = (output) => !readers[step].some((reader) => reader.name === output.name);
  const outputs = [...readers[step], ...row.outputs.filter(isUnread)];
  const reasons = element(
    "div",
    { class: "reasons" },
    row.why && element("h3", {}, `Copied because ${row.why}.`),
    section("Reads", "and why the writer is not fused with this", boundaryItems(row.inputs, "from", "From ")),
    section("Writes", "and why the reader is not", boundaryItems(outputs, "to", "To ")),
    section("Stages", "loop nests that run in turn on each tile", (row.stages ?? []).map(stageItem)),
  );
  return [row.nodes && element("div", { class: "drawing" }, drawKernel(row, choose)), reasons];
}

// The code view

const TYPES = String.raw`\b(?:[sufci]\d+(?:x\d+)?|bf16|pred|ptr|half|float|double|void)\b`;
const SYNTAX = {
  hlo: { keyword: String.raw`[\w-]+(?=\()|\bROOT\b`, type: TYPES },
  kernel: { keyword: String.raw`(?<=^ *)(?:function|for|if|else|loop|leave unless|store|set|call)\b`, type: TYPES },
  llvm: { comment: ";.*|, !.*", label: String.raw`^[\w.]+:`, keyword: String.raw`(?<== |^ +|^)[a-z]+\b`, type: TYPES },
  assembly: { comment: "(?:# |//).*", label: String.raw`^\S+:`, keyword: String.raw`(?<=^\t)[\w.]+` },
};
SYNTAX.optimized = SYNTAX.llvm;

function coloured(text, language) {
  if (text.length > MOST_COLOURED) return text;
  const pattern = Object.entries(SYNTAX[language]).map(([name, source]) => `(?<${name}>${source})`);
  const parts = [];
  let end = 0;
  for (const match of text.matchAll(new RegExp(pattern.join("|"), "gm"))) {
    const [kind] = Object.entries(match.groups).find(([, found]) => found);
    parts.push(text.slice(end, match.index), element("span", { class: kind }, match[0]));
    end = match.index + match[0].length;
  }
  return [parts, text.slice(end)];
}

let llvmStage = "llvm";

async function codeView(row) {
  if (!row.functions)
    return element("div", { class: "reasons" }, element("h3", {}, "Its code is part of ", driverLink()));
  const listings = await Promise.all(row.functions.map((name) => unpack(program.functions[name])));
  const pane = (title, language, ...links) => {
    const texts = listings.map((listing) => listing[language]);
    const text = language === "hlo" ? row.hlo : texts.filter(Boolean).join("\n\n");
    const isInlined = language !== "hlo" && !texts[0];
    const widen = (event) => event.target.closest(".pane").classList.toggle("wide");
    const heading = element(
      "h3",
      {},
      element("span", { class: "what" }, element("b", {}, title)),
      links,
      element("a", { click: widen }, "widen"),
    );
    const body = element(
      "pre",
      { class: language },
      isInlined && ["Inlined in ", driverLink(), ".\n\n"],
      coloured(text, language),
    );
    return element("div", { class: "pane" }, heading, body);
  };
  const isOptimized = llvmStage === "optimized";
  const toggle = () => {
    llvmStage = isOptimized ? "llvm" : "optimized";
    showChosen();
  };
  return [
    row.hlo && pane("HLO", "hlo"),
    pane("Kernel IR", "kernel"),
    pane(
      isOptimized ? "Optimised IR" : "LLVM IR",
      llvmStage,
      element("a", { click: toggle }, isOptimized ? "as written" : "optimised"),
    ),
    pane("Assembly", "assembly"),
  ];
}

const driverLink = () => element("a", { href: `#${DRIVER}/code` }, "the driver");

// The chosen step

function summaryOf({ tasks, grid, operations, bytes, timing, places }) {
  const rate = (amount) => Number(((amount * timing.calls) / timing.seconds / 1e9).toPrecision(3));
  const isRated = timing?.seconds && timing.bound;
  const sentences = [
    tasks && plural(tasks, "task"),
    grid?.length &&
      `tiles of ${grid.map(([, tile]) => tile).join(" × ")} over ${grid.map(([extent]) => extent).join(" × ")}`,
    operations && `${countText(operations)} operations`,
    bytes && `${bytesText(bytes)} moved`,
    timing && `${timeText(timing.seconds)} in ${plural(timing.calls, "call")}`,
    isRated && bytes && `${rate(bytes)} GB/s, ${rate(operations ?? 0)} GFLOP/s`,
    isRated && `${Math.round((100 * timing.least_seconds) / timing.seconds)}% of the ${timing.bound} limit`,
  ];
  return [sentences.filter(Boolean).join(" · "), element("div", {}, placesText(places ?? []))];
}

function placesText(places) {
  const files = Map.groupBy(places, (place) => place.replace(/:\d+$/, ""));
  const lines = (group) => group.map((place) => place.split(":").at(-1)).sort((a, b) => a - b);
  return [...files].map(([file, group]) => element("code", {}, `${file}:${lines(group).join(", ")} `));
}

async function showChosen() {
  const [step, wanted] = location.hash.slice(1).split("/");
  const previous = chosen;
  items[previous]?.setAttribute("aria-selected", false);
  const costliest = rows.findIndex((row) => costOf(row) === highestCost);
  chosen = step && (rows[step] || Number(step) === DRIVER) ? Number(step) : costliest;
  view = wanted === "code" || chosen === DRIVER ? "code" : "fusion";
  const row = rows[chosen] ?? { title: "calls the kernels from its loops and branches", functions: [program.driver] };

  document.body.className = view;
  items[chosen]?.setAttribute("aria-selected", true);
  items[chosen]?.scrollIntoView({ block: previous === undefined ? "center" : "nearest" });
  for (const drawing of [flow, memory]) drawing.mark(chosen);
  for (const name of ["fusion", "code"]) byId(`show-${name}`).setAttribute("aria-pressed", name === view);
  const peak = `at most ${bytesText(greatest(memory.live))} live (the line)`;
  byId("memory-note").textContent = program.arena.length
    ? `steps across, the arena's addresses up; ${peak}, ${bytesText(memory.live[chosen] ?? 0)} at this step`
    : "every temporary is in registers, on the stack or in a thread's scratch";
  const name = [chosen !== DRIVER && `Step ${chosen}`, row.functions?.[0]].filter(Boolean).join(", ");
  byId("title").replaceChildren(name, element("span", {}, ` ${row.title}`));
  byId("summary").replaceChildren(...summaryOf(row));
  const address = location.hash;
  const parts = view === "code" ? await codeView(row) : fusionView(row, chosen);
  if (address === location.hash) byId("view").replaceChildren(...[parts].flat().filter(Boolean));
}

function moveByKey(event) {
  const move = { ArrowDown: 1, ArrowUp: -1, Enter: 1 }[event.key];
  if (!move || event.target === byId("order")) return;
  event.preventDefault();
  const next = listed[listed.indexOf(chosen) + move];
  if (next !== undefined) choose(next);
}

showFacts();
showSteps();
if (program.arena.length) byId("memory-chart").append(memory.node);
showChosen();
addEventListener("hashchange", showChosen);
document.querySelector("nav").addEventListener("keydown", moveByKey);
for (const id of ["search", "order"]) byId(id).addEventListener("input", showSteps);
for (const name of ["fusion", "code"]) byId(`show-${name}`).addEventListener("click", () => choose(chosen, name));
