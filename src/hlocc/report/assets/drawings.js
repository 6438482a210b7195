// The three drawings: the flow between steps, memory over time, and the inside of one kernel.

const SVG_TAGS = new Set(["svg", "g", "path", "rect", "text", "circle", "title"]);
const ROW_HEIGHT = 24;
const GUTTER = 64;
const LONG_ARC = 40; // steps; a longer one is drawn only while one of its ends is chosen

// Strings among the children become text nodes, so nothing from the program is ever read as markup.
function element(tag, attributes = {}, ...children) {
  const node = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name, value);
    else node.setAttribute(name, value);
  }
  for (const child of children.flat(Infinity)) if (child) node.append(child);
  return node;
}

const greatest = (numbers, least = 0) => numbers.reduce((a, b) => Math.max(a, b), least);

function scaled(amount, step, units) {
  let unit = 0;
  for (; amount >= step && unit < units.length - 1; unit++) amount /= step;
  return `${amount < 100 ? Number(amount.toPrecision(3)) : Math.round(amount)} ${units[unit]}`.trim();
}
const bytesText = (count) => scaled(count, 1024, ["B", "KiB", "MiB", "GiB", "TiB"]);
const countText = (count) => scaled(count, 1000, ["", "thousand", "million", "billion", "trillion"]);
const timeText = (seconds) => scaled(seconds * 1e9, 1000, ["ns", "µs", "ms", "s"]);
const hueOf = (stage) => `--hue: ${(150 + stage * 137.5) % 360}`;

// An arc for each pair of steps that an array passes between. Further is wider, and more bytes is thicker.
function drawFlow(rows) {
  const arcs = [];
  const y = (row) => (row + 0.5) * ROW_HEIGHT;
  const x = (row) => GUTTER - 8 + 12 * rows[row].depth;
  rows.forEach((row, to) => {
    const bytesFrom = new Map();
    for (const { from, bytes } of row.inputs)
      if (from !== null) bytesFrom.set(from, (bytesFrom.get(from) ?? 0) + bytes);
    for (const [from, bytes] of bytesFrom) {
      const left = GUTTER - 18 - (GUTTER - 22) * (1 - (to - from) ** -0.35);
      const d = `M${x(from)} ${y(from)}H${left + 8}q-8 0 -8 8V${y(to) - 8}q0 8 8 8H${x(to)}`;
      const width = 0.6 + Math.max(0, Math.log2(bytes + 1) - 12) / 7;
      arcs.push({ from, to, node: element("path", { class: "arc", d, "stroke-width": width }) });
    }
  });
  const dots = rows.map(
    (row, k) => row.kind !== "heading" && element("circle", { class: "dot", cx: x(k), cy: y(k), r: 3 }),
  );
  const short = arcs.filter(({ from, to }) => to - from <= LONG_ARC);
  const front = element("g");
  const size = { width: greatest(rows.map((_, k) => x(k))) + 8, height: rows.length * ROW_HEIGHT };
  const node = element(
    "svg",
    size,
    short.map((arc) => arc.node),
    front,
    dots,
  );
  const mark = (chosen) => {
    front.replaceChildren();
    for (const { to, node } of arcs.filter((arc) => arc.from === chosen || arc.to === chosen)) {
      front.appendChild(node.cloneNode()).classList.add(to === chosen ? "read" : "written");
    }
  };
  return { node, mark };
}

// Steps go across and the arena's addresses go up. The line is the sum of the buffers that are live.
function drawMemory(rows, buffers, choose) {
  const top = greatest(
    buffers.map((buffer) => buffer.offset + buffer.bytes),
    1,
  );
  const height = (bytes) => (1000 * bytes) / top;
  const changes = new Array(rows.length + 1).fill(0);
  const boxes = buffers.map(({ name, shape, offset, bytes, first, last }) => {
    changes[first] += bytes;
    changes[last + 1] -= bytes;
    const place = { x: first, width: last + 1 - first, y: 1000 - height(offset + bytes), height: height(bytes) };
    const hint = `${name} ${shape}\n${bytesText(bytes)} at offset ${offset}, steps ${first} to ${last}`;
    return element("rect", { class: "buffer", ...place }, element("title", {}, hint));
  });
  let sum = 0;
  const live = rows.map((_, k) => (sum += changes[k]));
  const line = element("path", { class: "live", d: "M0 1000" + live.map((n) => `V${1000 - height(n)}h1`).join("") });
  const now = element("rect", { class: "now", y: -15, width: 1, height: 1030 });
  const click = (event) => {
    const { left, width } = node.getBoundingClientRect();
    choose(Math.floor(((event.clientX - left) / width) * rows.length));
  };
  const view = { viewBox: `0 -15 ${rows.length} 1030`, preserveAspectRatio: "none" };
  const node = element("svg", { ...view, click }, boxes, line, now);
  const mark = (chosen) => {
    const named = (arrays) => new Set(arrays.map((array) => array.buffer));
    const [read, written] = [named(rows[chosen]?.inputs ?? []), named(rows[chosen]?.outputs ?? [])];
    now.setAttribute("x", chosen);
    boxes.forEach((box, k) => {
      box.classList.toggle("read", read.has(k));
      box.classList.toggle("written", written.has(k));
    });
  };
  return { node, mark, live };
}

const NODE = { width: 140, height: 32, across: 152, down: 48, letters: 20 };

// Each node sits just above its earliest user, as near to the middle of its users as its neighbours allow.
function placeNodes(nodes) {
  for (const node of nodes) Object.assign(node, { level: 0, users: [] });
  for (const node of nodes.toReversed()) {
    for (const operand of node.operands) {
      operand.level = Math.max(operand.level, node.level + 1);
      operand.users.push(node);
    }
  }
  const levels = Map.groupBy(nodes, (node) => node.level);
  const mean = (numbers) => numbers.reduce((a, b) => a + b, 0) / (numbers.length || 1);
  for (let level = 0; level < levels.size; level++) {
    const row = levels.get(level);
    for (const node of row) node.wanted = 0.8 * mean(node.users.map((user) => user.x));
    row.sort((a, b) => a.wanted - b.wanted);
    row.forEach((node, k) => (node.x = k ? Math.max(node.wanted, row[k - 1].x + NODE.across) : node.wanted));
    const drift = mean(row.map((node) => node.x - node.wanted));
    for (const node of row) Object.assign(node, { x: node.x - drift, y: (levels.size - 1 - level) * NODE.down });
  }
}

// Constants and broadcasts are left out: they are half of most graphs, and cost nothing.
function kernelNodes(row) {
  const stored = new Set(row.stages.flatMap((stage) => stage.writes.map((array) => array.name)));
  const outputs = new Set(row.outputs.map((array) => array.name));
  const nodes = row.inputs.map((input) => ({ ...input, label: input.name, kind: "input", operands: [] }));
  const shown = new Set(nodes);
  for (const node of row.nodes) {
    const operands = [...new Set(node.operands.map((k) => nodes[k]).filter(Boolean))];
    if (["constant", "broadcast"].includes(node.opcode) && !stored.has(node.name)) {
      nodes.push(operands[0]);
    } else {
      const kind = outputs.has(node.name) ? "output" : stored.has(node.name) ? "stored" : "";
      const named = node.name.includes(node.opcode) ? node.name : `${node.opcode}: ${node.name}`;
      nodes.push({ ...node, label: kind ? named : node.opcode, kind, operands });
      shown.add(nodes.at(-1));
    }
  }
  return [...shown];
}

function drawEdge(from, to) {
  const [top, bottom] = [from.y + NODE.height, to.y];
  const isLong = from.level - to.level > 1;
  // A long edge bows outwards, round the nodes between its ends.
  const bow = isLong ? (from.x + to.x < 0 ? -1 : 1) * Math.min(150, 100 + (bottom - top) / 12) : 0;
  const lead = isLong ? 24 : (bottom - top) / 2;
  const d = `M${from.x} ${top}C${from.x + bow} ${top + lead} ${to.x + bow} ${bottom - lead} ${to.x} ${bottom}`;
  return element("path", { class: "edge", d });
}

function drawKernel(row, choose) {
  const nodes = kernelNodes(row);
  placeNodes(nodes);
  const short = (text) => (text.length > NODE.letters ? text.slice(0, NODE.letters - 1) + "…" : text);
  const boxes = nodes.map((node) => {
    const [isStaged, isLinked] = [Number.isInteger(node.stage), Number.isInteger(node.from)];
    const attributes = {
      class: `node ${node.kind} ${isStaged ? "staged" : ""} ${isLinked ? "linked" : ""}`,
      style: hueOf(node.stage ?? 0),
      transform: `translate(${node.x} ${node.y})`,
      click: () => isLinked && choose(node.from),
    };
    return element(
      "g",
      attributes,
      element("title", {}, `${node.name} ${node.shape}`),
      element("rect", { x: -NODE.width / 2, width: NODE.width, height: NODE.height, rx: 5 }),
      element("text", { y: 13 }, short(node.label)),
      element("text", { y: 26 }, short(node.shape)),
    );
  });
  const edges = nodes.map((node) => node.operands.map((operand) => drawEdge(operand, node)));
  const left = -greatest(nodes.map((node) => -node.x)) - 120;
  const width = greatest(nodes.map((node) => node.x)) + 120 - left;
  const height = greatest(nodes.map((node) => node.y)) + NODE.height + 28;
  // It starts shrunk to fit. A click shows that spot at full size, and another goes back.
  const click = ({ currentTarget: svg, clientX, clientY }) => {
    const before = svg.getBoundingClientRect();
    svg.classList.toggle("zoomed");
    const after = svg.getBoundingClientRect();
    const growth = after.width / before.width;
    const shift = (at, edge) => after[edge] + (at - before[edge]) * growth - at;
    svg.parentNode.scrollBy(shift(clientX, "left"), shift(clientY, "top"));
  };
  return element("svg", { viewBox: `${left} -14 ${width} ${height}`, width, click }, edges, boxes);
}
