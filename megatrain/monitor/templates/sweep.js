const byId = (id) => document.getElementById(id);
const { rows, metric, rates, rateLabels, law, mixes } = JSON.parse(byId("data").textContent);
const finished = rows.filter(({ status }) => status === "finished");

const color = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`);
// Plotly reads tags and entities in a label.
const asText = (text) => String(text).replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const wrapped = (text) => (String(text).match(/.{1,60}/gsu) ?? []).slice(0, 12).map(asText).join("<br>");
const valueOf = (row, key) => row.settings[key] ?? row.metrics[key];
const distinct = (values) => [...new Set(values)];

// Long labels lose the start that they all share, and then their end.
function shortened(values) {
  const texts = values.map(String);
  let start = 0;
  if (texts.length > 1 && texts.some((text) => text.length > 32)) {
    while (texts.every((text) => start < text.length && text[start] === texts[0][start])) start++;
  }
  const cut = (text) => (text.length > 32 ? `${text.slice(0, 31)}…` : text);
  return texts.map((text) => asText(cut(start > 12 ? `…${text.slice(start - 8)}` : text)));
}

function draw(plot, traces, x, y, showlegend = true) {
  const axis = ({ title, ...rest }) => ({
    title: { text: wrapped(title) }, gridcolor: color("rule"), zeroline: false, automargin: true,
    exponentformat: "e", minorloglabels: "complete", ...rest,
  });
  Plotly.react(plot, traces.map((trace) => ({ mode: "markers", ...trace })), {
    xaxis: axis(x), yaxis: axis(y), showlegend, margin: { l: 56, r: 8, t: 28, b: 40 },
    colorway: [0, 1, 2, 3, 4, 5, 6, 7].map((n) => color(`c${n}`)), font: { color: color("faint"), size: 11 },
    paper_bgcolor: color("card"), plot_bgcolor: color("card"), hoverlabel: { namelength: -1 },
  }, { responsive: true, displaylogo: false, showTips: false, modeBarButtons: [["zoom2d", "pan2d", "autoScale2d"]] });
}

const headings = [...document.querySelectorAll("#runs th")];
headings.forEach((heading, column) => heading.addEventListener("click", () => {
  const sign = heading.ariaSort === "ascending" ? -1 : 1;
  headings.forEach((each) => each.removeAttribute("aria-sort"));
  heading.ariaSort = sign > 0 ? "ascending" : "descending";
  const body = byId("runs").tBodies[0];
  body.append(...[...body.rows].sort((...pair) => {
    const [a, b] = pair.map((row) => row.cells[column].dataset.value ?? row.cells[column].textContent.trim());
    if (!a || !b) return !a - !b; // Empty cells come last either way.
    return sign * (Number.isNaN(a - b) ? a.localeCompare(b, "en", { numeric: true }) : a - b);
  }));
}));

function explore() {
  const [x, y, by] = ["x", "y", "by"].map((id) => byId(id).value);
  const drawn = finished.filter((row) => valueOf(row, x) !== undefined && y in row.metrics);
  const values = distinct(drawn.map((row) => valueOf(row, x)));
  const isNumeric = values.every((value) => typeof value === "number");
  const groups = distinct(drawn.map((row) => valueOf(row, by)));
  const names = shortened(groups.map((group) => group ?? "not set"));
  const traces = groups.map((group, n) => {
    const own = drawn.filter((row) => valueOf(row, by) === group);
    return {
      name: names[n], marker: { size: 9 }, hoverinfo: "y+text", y: own.map((row) => row.metrics[y]),
      x: own.map((row) => (isNumeric ? valueOf(row, x) : values.indexOf(valueOf(row, x)))),
      text: own.map((row) => Object.entries(row.settings).map((pair) => wrapped(pair.join(" = "))).join("<br>")),
    };
  });
  const type = (id) => (byId(id).checked ? "log" : "linear");
  const ticks = isNumeric ? { type: type("log-x") } : { type: "linear", tickvals: [...values.keys()], ticktext: shortened(values) };
  draw(document.querySelector("#explorer .plot"), traces, { title: x, ...ticks }, { title: y, type: type("log-y") }, Boolean(by));
}

function chooseScale() {
  const values = finished.map((row) => valueOf(row, byId("x").value));
  byId("log-x").checked = Math.min(...values) > 0 && Math.max(...values) >= 4 * Math.min(...values);
}
byId("x").addEventListener("input", chooseScale);
byId("explorer").addEventListener("input", explore);
chooseScale();
explore();

if (rates.length) {
  const traces = rates.map(({ rates: x, values: y }, n) => ({ x, y, mode: "lines+markers", name: wrapped(rateLabels[n]) }));
  const tickvals = distinct(rates.flatMap((each) => each.rates));
  draw(byId("rates"), traces, { title: "optim.lr", type: "log", tickvals }, { title: metric }, false);
}

if (law) {
  const compute = (points) => points.map(({ parameters, tokens }) => 6 * parameters * tokens);
  const traces = distinct(law.points.map((point) => point.parameters)).flatMap((size, n) => {
    const own = law.points.filter((point) => point.parameters === size);
    const shared = { x: compute(own), name: `${size.toLocaleString("en")} parameters`, legendgroup: n + 1 };
    const style = { color: color(`c${n % 8}`) };
    return [
      { ...shared, y: own.map((point) => point.loss), marker: { ...style, size: 9 } },
      { ...shared, y: own.map((point) => point.fitted), mode: "lines", line: style, showlegend: false },
    ];
  });
  const { predictions } = law;
  traces.push({
    name: "predicted", x: compute(predictions), y: predictions.map(({ loss }) => loss),
    marker: { color: color("ink"), symbol: "diamond", size: 9 },
    error_y: { array: predictions.map(({ loss, high }) => high - loss), arrayminus: predictions.map(({ loss, low }) => loss - low) },
  });
  draw(byId("law"), traces, { title: "6 × parameters × tokens", type: "log" }, { title: metric });
}

document.querySelectorAll(".mix").forEach((plot, n) => {
  const sets = Object.values(mixes[n].sets), names = shortened(Object.keys(mixes[n].sets));
  const all = sets.flatMap(({ measured }) => measured), ends = [Math.min(...all), Math.max(...all)];
  const diagonal = { x: ends, y: ends, mode: "lines", line: { color: color("rule") }, showlegend: false, hoverinfo: "skip" };
  const traces = sets.map(({ measured, fitted }, set) => ({ x: measured, y: fitted, name: names[set], marker: { size: 9, color: color(`c${set % 8}`) } }));
  draw(plot, [diagonal, ...traces], { title: "measured loss" }, { title: "fitted loss" });
});
