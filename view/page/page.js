// The page of `gpupool view`. data.go describes its input. A moment is the index of an event,
// and shows the state just after it. Text from the trace reaches the page only as text nodes.

const COLOURED_HOLDERS = 8;
const LISTED_HOLDERS = 11;
const MAP_ROWS = 24;
const AXIS_WIDTH = 72;
// What a cell of the map holds, if not the index of a block.
const IDLE = -1;
const UNMAPPED = -2;
const EMPTY_COLOURS = new Map([
  [IDLE, "idle"],
  [UNMAPPED, "unmapped"],
]);

const byId = (id) => document.getElementById(id);
const count = (n) => n.toLocaleString("en-US");
const counted = (n, noun) => `${count(n)} ${noun}${n === 1 ? "" : "s"}`;
const clamp = (n, low, high) => Math.max(low, Math.min(high, n));
const largest = (numbers) => numbers.reduce((a, b) => Math.max(a, b), 0);

function size(bytes) {
  const units = ["B", "KiB", "MiB", "GiB", "TiB"];
  const power = clamp(Math.floor(Math.log2(bytes) / 10), 0, units.length - 1);
  return `${Number((bytes / 1024 ** power).toPrecision(4))} ${units[power]}`;
}

function element(tag, ...children) {
  const made = document.createElement(tag);
  made.append(...children);
  return made;
}

// Reading the data

async function tableReader(base64) {
  const text = atob(base64);
  const packed = new Uint8Array(text.length).map((_, i) => text.charCodeAt(i));
  const stream = new Blob([packed]).stream().pipeThrough(new DecompressionStream("gzip"));
  const bytes = new Uint8Array(await new Response(stream).arrayBuffer());
  let at = 0;
  const varint = () => {
    let value = 0;
    for (let scale = 1; ; scale *= 128) {
      const byte = bytes[at++];
      value += (byte & 127) * scale;
      if (!(byte & 128)) return value;
    }
  };
  return (...columns) => {
    const table = { length: varint() };
    for (const name of columns) table[name] = new Float64Array(table.length).map(varint);
    return table;
  };
}

function accumulate(numbers) {
  for (let i = 1; i < numbers.length; i++) numbers[i] += numbers[i - 1];
  return numbers;
}

function liveSeries() {
  const changes = new Float64Array(data.events + 1);
  for (let b = 0; b < blocks.length; b++) {
    changes[blocks.from[b]] += blocks.bytes[b];
    changes[blocks.from[b] + blocks.lifetime[b]] -= blocks.bytes[b];
  }
  const values = accumulate(changes).subarray(0, data.events);
  return { name: "live", colour: "live", values, peak: largest(values) };
}

function stepSeries(name, colour, steps) {
  const values = new Float64Array(data.events);
  for (let i = 0; i < steps.length; i++) values.fill(steps.bytes[i], steps.event[i], steps.event[i + 1]);
  return { name, colour, values, peak: largest(steps.bytes) };
}

const data = JSON.parse(byId("data").textContent);
const readTable = await tableReader(data.tables);
const blocks = readTable("from", "lifetime", "bytes", "offset", "holder", "stream");
accumulate(blocks.from);
const mappings = readTable("from", "to", "slot", "slots");
const live = liveSeries();
const series = [live, stepSeries("gpupool reserves", "reserved", readTable("event", "bytes"))];
const original = readTable("event", "bytes");
if (original.length) series.push(stepSeries("PyTorch reserved", "original", original));
const peakMoment = live.values.indexOf(live.peak);
const allAddresses = { start: 0, rowBytes: Math.max(1, Math.ceil(data.slots / MAP_ROWS) * data.pageBytes) };

/** Calls visit with each block that is live at a moment. */
function eachLive(moment, visit) {
  for (let b = 0; b < blocks.length && blocks.from[b] <= moment; b++) {
    if (moment < blocks.from[b] + blocks.lifetime[b]) visit(b);
  }
}

function largestHolders(moment) {
  const bytes = new Float64Array(data.holders.length);
  const counts = new Uint32Array(data.holders.length);
  eachLive(moment, (b) => {
    bytes[blocks.holder[b]] += blocks.bytes[b];
    counts[blocks.holder[b]]++;
  });
  const top = [];
  bytes.forEach((held, holder) => {
    if (held <= (top[LISTED_HOLDERS - 1]?.bytes ?? 0)) return;
    top.push({ holder, bytes: held, blocks: counts[holder] });
    top.sort((a, b) => b.bytes - a.bytes).splice(LISTED_HOLDERS);
  });
  return { top, blocks: counts.reduce((a, b) => a + b, 0) };
}

// A holder keeps its colour at every moment.
const holderColours = new Map(
  largestHolders(peakMoment)
    .top.slice(0, COLOURED_HOLDERS)
    .map((row, rank) => [row.holder, `holder-${rank}`]),
);
const holderColour = (holder) => holderColours.get(holder) ?? "other";
const holderName = (holder) =>
  data.holders[holder].label ?? `unlabelled, ${size(data.holders[holder].bytes ?? 0)} each`;

// Drawing

const state = {
  moment: peakMoment,
  first: 0, // the timeline shows `shown` events from this one
  shown: data.events,
  addresses: allAddresses,
  focus: null, // a holder that the map picks out
  outlines: null, // the series by pixel, kept while the timeline's range and width stay
  cells: null, // the map by pixel
};

/** Clears a canvas, and returns what is needed to draw on it in CSS pixels. */
function surface(id) {
  const canvas = byId(id);
  const { clientWidth, clientHeight } = canvas;
  canvas.width = clientWidth * devicePixelRatio;
  canvas.height = clientHeight * devicePixelRatio;
  const pen = canvas.getContext("2d");
  const styles = getComputedStyle(canvas);
  const colours = {};
  const colour = (name) => {
    colours[name] ??= styles.getPropertyValue(`--${name}`);
    return colours[name];
  };
  pen.scale(devicePixelRatio, devicePixelRatio);
  pen.translate(AXIS_WIDTH, 0);
  pen.font = `11px ${styles.fontFamily}`;
  pen.textBaseline = "middle";
  return {
    pen,
    colour,
    width: Math.max(1, clientWidth - AXIS_WIDTH),
    height: clientHeight,
    box(name, x, y, width, height) {
      pen.fillStyle = colour(name);
      pen.fillRect(x, y, width, height);
    },
    write(text, x, y, align) {
      pen.fillStyle = colour("faint");
      pen.textAlign = align;
      pen.fillText(text, x, y);
    },
  };
}

/** Gives each pixel the largest value of its events, so that no spike is lost. */
function outline({ values }, width) {
  const eventAt = (x) => state.first + Math.floor((x * state.shown) / width);
  return new Float64Array(width).map((_, x) =>
    largest(values.subarray(eventAt(x), Math.max(eventAt(x) + 1, eventAt(x + 1)))),
  );
}

function drawTimeline() {
  const { pen, colour, width, height, box, write } = surface("timeline");
  const most = Math.max(4, ...series.map((s) => s.peak)) * 1.04;
  const floor = height - 22;
  const yOf = (bytes) => floor - (bytes / most) * (floor - 6);
  const xOf = (moment) => ((moment + 0.5 - state.first) / state.shown) * width;

  const byteStep = 2 ** Math.ceil(Math.log2(most / 6));
  for (let bytes = 0; bytes <= most; bytes += byteStep) {
    box("rule", 0, Math.round(yOf(bytes)), width, 1);
    write(size(bytes), -10, yOf(bytes), "right");
  }
  const least = Math.max(1, (state.shown * 110) / width);
  const eventStep = [1, 2, 5, 10].map((n) => n * 10 ** Math.floor(Math.log10(least))).find((n) => n >= least);
  for (let n = Math.ceil((state.first + 1) / eventStep) * eventStep; xOf(n - 1) < width - 30; n += eventStep) {
    write(count(n), xOf(n - 1), floor + 13, "center");
  }
  write("event", -10, floor + 15, "right");

  state.outlines ??= series.map((s) => outline(s, width));
  series.forEach((s, i) => {
    const path = new Path2D();
    state.outlines[i].forEach((bytes, x) => {
      path.lineTo(x + 0.5, yOf(bytes));
    });
    if (s === live) {
      const area = new Path2D(path);
      area.lineTo(width, floor);
      area.lineTo(0, floor);
      pen.fillStyle = colour("live-fill");
      pen.fill(area);
    }
    Object.assign(pen, { strokeStyle: colour(s.colour), lineWidth: s === live ? 1 : 2, lineJoin: "round" });
    pen.stroke(path);
  });
  box("ink", clamp(xOf(state.moment) - 0.75, 0, width - 1.5), 0, 1.5, floor);
}

function mapCells(width) {
  const { start, rowBytes } = state.addresses;
  const cells = new Int32Array(width * MAP_ROWS).fill(UNMAPPED);
  const paint = (value, offset, bytes) => {
    const from = Math.floor(((offset - start) * width) / rowBytes);
    const to = Math.max(from + 1, Math.floor(((offset + bytes - start) * width) / rowBytes));
    if (to > 0 && bytes > 0) cells.fill(value, Math.max(from, 0), to);
  };
  for (let m = 0; m < mappings.length && mappings.from[m] <= state.moment; m++) {
    if (state.moment >= mappings.to[m]) continue;
    paint(IDLE, mappings.slot[m] * data.pageBytes, mappings.slots[m] * data.pageBytes);
  }
  eachLive(state.moment, (b) => paint(b, blocks.offset[b], blocks.bytes[b]));
  return cells;
}

function drawMap() {
  const { pen, width, height, box, write } = surface("map");
  const { start, rowBytes } = state.addresses;
  const rowHeight = height / MAP_ROWS;
  state.cells = mapCells(width);
  for (let row = 0; row < MAP_ROWS; row++) {
    const cells = state.cells.subarray(row * width, (row + 1) * width);
    pen.globalAlpha = 1;
    if (row % 4 === 0) write(`+${size(row * rowBytes)}`, -10, (row + 0.5) * rowHeight, "right");
    for (let x = 0, end = 0; x < width; x = end) {
      const cell = cells[x];
      while (cells[end] === cell) end++;
      const holder = blocks.holder[cell];
      const name = cell >= 0 ? holderColour(holder) : EMPTY_COLOURS.get(cell);
      const gap = cell >= 0 && end - x > 3 ? 1 : 0;
      pen.globalAlpha = cell < 0 || state.focus === null || state.focus === holder ? 1 : 0.15;
      box(name, x, row * rowHeight, end - x - gap, rowHeight - 2);
    }
  }
  const zoomed = byId("map").classList.toggle("zoomed", state.addresses !== allAddresses);
  byId("map-title").textContent = `Address space at event ${count(state.moment + 1)}`;
  byId("map-hint").textContent = zoomed
    ? `${size(rowBytes * MAP_ROWS)} from offset ${size(start)}. Click to see everything again.`
    : `Where gpupool puts the blocks, ${size(rowBytes)} to a row. Click a row to enlarge it.`;
}

function holderRow(name, colour, held) {
  const share = `${((100 * held.bytes) / live.values[state.moment]).toFixed(1)}%`;
  const row = element("tr", ...[name, count(held.blocks), size(held.bytes), share].map((text) => element("td", text)));
  row.style.setProperty("--swatch", `var(--${colour})`);
  row.onpointermove = (event) =>
    showTip(event, [name, `${count(held.bytes)} bytes in ${counted(held.blocks, "block")}`]);
  row.onpointerenter = () => update({ focus: held.holder ?? null }, drawMap);
  return row;
}

function drawHolders() {
  const { top, blocks: liveBlocks } = largestHolders(state.moment);
  const rows = top.map((held) => holderRow(holderName(held.holder), holderColour(held.holder), held));
  const rest = { bytes: live.values[state.moment], blocks: liveBlocks };
  for (const held of top) {
    rest.bytes -= held.bytes;
    rest.blocks -= held.blocks;
  }
  if (rest.bytes > 0) rows.push(holderRow("everything else", "other", rest));
  byId("holders").replaceChildren(...rows);
  const when = state.moment === peakMoment ? "the peak" : `event ${count(state.moment + 1)}`;
  byId("holders-title").textContent = `Largest holders at ${when}`;
}

const readings = (moment) => series.map((s) => `${s.name} ${size(s.values[moment])}`);

function drawAll() {
  Object.assign(byId("moment"), { min: state.first, max: state.first + state.shown - 1, value: state.moment });
  const items = readings(state.moment).map((text, i) => {
    const item = element("li", text);
    item.style.setProperty("--swatch", `var(--${series[i].colour})`);
    return item;
  });
  byId("legend").replaceChildren(...items);
  drawTimeline();
  drawMap();
  drawHolders();
}

function drawHeader() {
  const facts = [
    counted(data.events, "event"),
    counted(largest(blocks.stream) + 1, "stream"),
    counted(data.pageMoves, "page move"),
  ];
  if (data.cutShort) facts.push("the file is cut short");
  byId("summary").textContent = facts.join(" · ");
  for (const s of series) {
    const figure = element("dd", size(s.peak));
    if (s !== live && live.peak > 0) figure.append(element("small", `${(s.peak / live.peak).toFixed(2)}×`));
    byId("figures").append(element("div", element("dt", s === live ? "Peak live" : s.name), figure));
  }
}

// Pointing and clicking

function update(changes, draw = drawAll) {
  Object.assign(state, changes);
  draw();
}

function showTip({ clientX, clientY }, lines) {
  const tip = byId("tip");
  tip.replaceChildren(...lines.map((line) => element("div", line)));
  tip.hidden = lines.length === 0;
  tip.style.left = "0"; // so that it is measured at its full width
  tip.style.left = `${clamp(clientX + 14, 0, innerWidth - tip.offsetWidth - 20)}px`;
  tip.style.top = `${clamp(clientY + 16, 0, innerHeight - tip.offsetHeight - 4)}px`;
}

function zoomTimeline(factor, moment = state.moment) {
  const shown = Math.min(Math.max(Math.round(state.shown * factor), 16), data.events);
  update({ moment, shown, first: clamp(moment - (shown >> 1), 0, data.events - shown), outlines: null });
}

function momentAt({ offsetX, target }) {
  const index = Math.floor(((offsetX - AXIS_WIDTH) / (target.clientWidth - AXIS_WIDTH)) * state.shown);
  return state.first + clamp(index, 0, state.shown - 1);
}

const rowAt = ({ offsetY, target }) => clamp(Math.floor((offsetY / target.clientHeight) * MAP_ROWS), 0, MAP_ROWS - 1);

function describeCell(event) {
  const x = Math.floor(event.offsetX) - AXIS_WIDTH;
  const b = x < 0 ? UNMAPPED : state.cells[(rowAt(event) * state.cells.length) / MAP_ROWS + x];
  if (b === IDLE) return ["Idle", "Reserved, and free for the next block"];
  if (!(b >= 0)) return [];
  const to = blocks.from[b] + blocks.lifetime[b];
  return [
    data.holders[blocks.holder[b]].label ?? "Unlabelled block",
    `${size(blocks.bytes[b])} (${count(blocks.bytes[b])} bytes) on stream ${blocks.stream[b]}`,
    `Allocated at event ${count(blocks.from[b] + 1)}, ${to < data.events ? `freed at ${count(to + 1)}` : "never freed"}`,
  ];
}

function listen() {
  const timeline = byId("timeline");
  timeline.onpointerdown = (event) => {
    timeline.setPointerCapture(event.pointerId);
    update({ moment: momentAt(event) });
  };
  timeline.onpointermove = (event) => {
    const moment = momentAt(event);
    if (event.buttons) update({ moment });
    showTip(event, [`Event ${count(moment + 1)}`, ...readings(moment)]);
  };
  byId("moment").oninput = ({ target }) => update({ moment: target.valueAsNumber });
  byId("to-peak").onclick = () => zoomTimeline(1, peakMoment);
  byId("zoom-in").onclick = () => zoomTimeline(1 / 4);
  byId("zoom-out").onclick = () => zoomTimeline(4);

  byId("map").onpointermove = (event) => showTip(event, describeCell(event));
  byId("map").onclick = (event) => {
    const row = { start: rowAt(event) * allAddresses.rowBytes, rowBytes: allAddresses.rowBytes / MAP_ROWS };
    update({ addresses: state.addresses === allAddresses ? row : allAddresses }, drawMap);
  };
  for (const id of ["timeline", "map", "holders"]) {
    byId(id).onpointerleave = (event) => {
      showTip(event, []);
      update({ focus: null }, drawMap);
    };
  }
  addEventListener("resize", () => update({ outlines: null }));
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", drawAll);
}

drawHeader();
drawAll();
listen();
