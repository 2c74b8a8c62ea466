// Renders `/status`. Names and causes are untrusted text, so they enter the page only as text nodes.
"use strict";

const REFRESH_INTERVAL_MS = 2000;
const RATE_SAMPLE_COUNT = 3;
const PLOT = { left: 52, right: 480, top: 6, bottom: 130 };
const UNKNOWN = "–";
const HELD_REASON = "the config has rules, and does not name it";

const getElement = (id) => document.getElementById(id);
const setText = (id, text) => (getElement(id).textContent = text);
const formatCompact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 }).format;
const formatInteger = new Intl.NumberFormat("en", { maximumFractionDigits: 0 }).format;

function formatDuration(seconds) {
  const units = [[86400, "d"], [3600, "h"], [60, "min"], [1, "s"]];
  const [size, unit] = units.find(([size]) => seconds >= size) ?? (seconds ? [0.001, "ms"] : [1, "s"]);
  return `${+(seconds / size).toFixed(size < 1 ? 0 : 1)} ${unit}`;
}

function formatBytes(count) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(count, 1)) / 10));
  return `${+(count / 1024 ** power).toFixed(power ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

function populateElement(element, attributes, children) {
  Object.entries(attributes).forEach(([name, value]) => element.setAttribute(name, value));
  element.append(...children);
  return element;
}
const createHtml = (tag, attributes, ...children) => populateElement(document.createElement(tag), attributes, children);
const createSvg = (tag, attributes, ...children) =>
  populateElement(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

// Returns the increase per second of `counter` at each sample. Counters reset when a leader becomes a standby.
function computeRates(history, counter) {
  return history.map((sample, index) => {
    const earlier = history[Math.max(0, index - RATE_SAMPLE_COUNT)];
    return index ? (Math.max(0, sample[counter] - earlier[counter]) * 1000) / (sample.unix_ms - earlier.unix_ms) : null;
  });
}

// `values` has one entry per sample; null leaves a gap. The axis reaches at least `minPeak`, so noise stays small.
function drawChart(id, history, values, minPeak, formatValue) {
  const now = history.at(-1).unix_ms;
  const spanMs = Math.max(1, Math.round((now - history[0].unix_ms) / 60000 + 0.4)) * 60000;
  const peak = Math.max(minPeak, ...values);
  const magnitude = 10 ** Math.floor(Math.log10(peak));
  const axisMax = [1, 2, 4, 6, 10].map((step) => step * magnitude).find((limit) => limit >= peak);
  const scaleX = (ms) => Math.max(PLOT.left, PLOT.right - ((now - ms) / spanMs) * (PLOT.right - PLOT.left)).toFixed(1);
  const scaleY = (value) => (PLOT.bottom - (value / axisMax) * (PLOT.bottom - PLOT.top)).toFixed(1);

  const segments = [[]];
  values.forEach((value, index) =>
    value === null ? segments.push([]) : segments.at(-1).push([scaleX(history[index].unix_ms), scaleY(value)]),
  );
  const curves = segments.filter((segment) => segment.length).flatMap((segment) => [
    createSvg("polygon", {
      class: "area",
      points: [[segment[0][0], scaleY(0)], ...segment, [segment.at(-1)[0], scaleY(0)]].join(" "),
    }),
    createSvg("polyline", { class: "curve", points: segment.join(" ") }),
  ]);
  const grid = [0, axisMax / 2, axisMax].flatMap((value) => [
    createSvg("line", { x1: PLOT.left, x2: PLOT.right, y1: scaleY(value), y2: scaleY(value) }),
    createSvg("text", { x: PLOT.left - 8, y: scaleY(value), dy: 4, "text-anchor": "end" }, formatValue(value)),
  ]);
  const timeLabels = [
    createSvg("text", { x: PLOT.left, y: PLOT.bottom + 17 }, `${formatDuration(spanMs / 1000)} ago`),
    createSvg("text", { x: PLOT.right, y: PLOT.bottom + 17, "text-anchor": "end" }, "now"),
  ];
  getElement(id).replaceChildren(...grid, ...timeLabels, ...curves);
}

function showCondition({ state, code, cause, mend }) {
  getElement("state").dataset.state = getElement("error").dataset.state = state;
  setText("state", state);
  setText("code", code);
  setText("cause", cause);
  setText("mend", mend);
  getElement("error").hidden = !cause;
  getElement("code-line").hidden = !code;
  getElement("mend-line").hidden = !mend;
  getElement("standby").hidden = state !== "standby";
  document.title = `${getElement("name").textContent}: ${state}`;
}

function showLagAndThroughput({ lag_seconds, slot, history }) {
  const eventRates = computeRates(history, "events");
  setText("lag", lag_seconds === null ? UNKNOWN : formatDuration(lag_seconds));
  setText("lag-bytes", slot ? `${formatBytes(slot.lag_bytes)} of WAL to confirm` : "");
  setText("rate", formatInteger(eventRates.at(-1) ?? 0));
  setText("byte-rate", `${formatBytes(computeRates(history, "bytes").at(-1) ?? 0)}/s`);
  drawChart("lag-chart", history, history.map((sample) => sample.lag_seconds), 1, formatDuration);
  drawChart("rate-chart", history, eventRates, 10, formatCompact);
}

function showSlot(slot) {
  getElement("slot").hidden = !slot;
  if (!slot) return;
  const isLimited = slot.headroom_bytes !== null;
  const headroom = Math.max(0, slot.headroom_bytes);
  const headroomText = isLimited ? `${formatBytes(headroom)} more before the slot is lost` : "the server sets no limit";
  setText("retained", formatBytes(slot.retained_bytes));
  setText("headroom", slot.lost ? "the slot is lost" : headroomText);
  const value = slot.retained_bytes;
  Object.assign(getElement("wal"), { hidden: !isLimited, max: value + headroom, value });
}

function createRepairDetail({ cause, step, percent, rows_compared, rows_sent, keys_deleted, seconds_left }) {
  const hasPercent = step === "comparing" || step === "sending";
  const parts = [
    `${formatInteger(rows_compared)} rows compared`,
    `${formatInteger(rows_sent)} sent`,
    ...(keys_deleted ? [`${formatInteger(keys_deleted)} deleted`] : []),
    ...(seconds_left === null ? [] : [`${formatDuration(seconds_left)} left`]),
  ];
  const bar = hasPercent ? [createHtml("progress", { max: 100, value: percent }), `${step} ${percent}%`] : [step];
  return [createHtml("p", {}, cause), createHtml("p", {}, ...bar), createHtml("p", {}, parts.join(", "))];
}

function showTables({ tables, published_tables }) {
  const createRow = ({ table, state, percent, rows, reason, repair }) => {
    const createBar = () => [
      createHtml("progress", { max: 100, value: percent }),
      `${percent}%, ${formatInteger(rows)} rows`,
    ];
    const badge = createHtml("span", { class: "badge", "data-state": state }, state);
    const reasonText = state === "held" ? HELD_REASON : (reason ?? "");
    const repairDetail = repair ? createRepairDetail(repair) : [];
    const detail = state === "loading" && !repair ? createBar() : [reasonText, ...repairDetail];
    const cells = [table, badge].map((content) => createHtml("td", {}, content));
    return createHtml("tr", {}, ...cells, createHtml("td", { class: "muted" }, ...detail));
  };
  const isTruncated = tables.length < published_tables;
  getElement("table-list").hidden = !tables.length;
  const summary = `${tables.length} of ${formatInteger(published_tables)} tables; those that need attention are first`;
  setText("table-count", isTruncated ? summary : "Tables");
  getElement("tables").replaceChildren(...tables.map(createRow));
}

async function refreshPage() {
  const request = fetch("status", { signal: AbortSignal.timeout(5 * REFRESH_INTERVAL_MS) });
  const status = await request.then((response) => response.json()).catch(() => null);
  setTimeout(refreshPage, REFRESH_INTERVAL_MS);
  if (!status) {
    return showCondition({ state: "unreachable", cause: "the process does not respond; these values are outdated" });
  }
  setText("name", status.name);
  setText("version", `pgsluice ${status.version}`);
  showCondition(status.condition);
  showSlot(status.slot);
  showTables(status);
  if (status.history.length) showLagAndThroughput(status);
}

refreshPage();
