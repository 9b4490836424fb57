const runs = [...document.querySelectorAll("#runs label")];
const smoothing = document.getElementById("smoothing");
const figures = [...document.querySelectorAll("figure")];
const inView = new Set();
const options = { responsive: true, displaylogo: false, showTips: false, modeBarButtons: [["zoom2d", "pan2d", "autoScale2d"]] };

const color = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`);
// Plotly reads tags and entities in a name.
const asText = (name) => name.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

// An exponential moving average, without the pull toward zero at its start.
function smoothed(values, decay) {
  let [sum, weight] = [0, 0];
  return values.map((value) => (sum = decay * sum + value) / (weight = decay * weight + 1));
}

function traces({ run, x, y, means }) {
  const decay = smoothing.valueAsNumber;
  const logged = {
    x, y, name: asText(runs[run].textContent), visible: runs[run].control.checked,
    mode: x.length > 25 ? "lines" : "lines+markers", marker: { size: 5 },
    line: { color: color(`c${run % 8}`), width: 1.5, dash: ["solid", "dash", "dot"][Math.floor(run / 8) % 3] },
  };
  if (!decay) return [logged];
  return [{ ...logged, opacity: 0.25 }, { ...logged, y: smoothed(means, decay), name: `${logged.name}, smoothed` }];
}

// A row of 16-bit logarithms, as `layer_map.py` codes them.
function decoded(text = "") {
  const codes = new Uint16Array(Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0)).buffer);
  return [...codes].map((code) => (code < 2 ? null : code === 65535 ? Infinity : 2 ** ((code - 32768) / 512)));
}

function drawLayers(figure, plot) {
  const { steps, cells, groups } = (plot.layers ??= JSON.parse(plot.dataset.layers));
  const [metric, group] = figure.querySelectorAll("select");
  const isRelative = figure.querySelector("input").checked;
  const names = groups[group.selectedIndex][1];
  const values = names.map((name) => decoded(cells[name][metric.value]));
  const z = values.map((row) => {
    const finite = row.filter(Number.isFinite).sort((a, b) => a - b);
    const unit = isRelative ? finite[finite.length >> 1] : 1;
    return steps.map((_, at) => (Number.isFinite(row[at]) ? Math.log10(row[at] / unit) : null));
  });
  const [low, high] = z.flat().reduce(
    ([low, high], each) => (each === null ? [low, high] : [Math.min(low, each), Math.max(high, each)]),
    [Infinity, -Infinity]);
  const reach = Math.max(-low, high, 0.1);
  const [zmin, zmax] = isRelative || low > high ? [-reach, reach] : [low - 0.005, high + 0.005];
  const tickvals = [0, 0.25, 0.5, 0.75, 1].map((share) => zmin + share * (zmax - zmin));
  const ticktext = tickvals.map((each) => (10 ** each).toPrecision(3) + (isRelative ? "×" : ""));
  const map = { type: "heatmap", x: steps, y: names.map(asText), hoverongaps: false };
  const height = Math.min(900, Math.max(180, 60 + 16 * names.length));
  plot.style.height = `${height}px`;
  Plotly.react(plot, [{
    ...map, z, zmin, zmax, customdata: values, colorbar: { tickvals, ticktext, thickness: 12, outlinewidth: 0 },
    colorscale: isRelative ? [[0, color("c0")], [0.5, color("rule")], [1, color("c1")]] : "Viridis",
    hovertemplate: "%{y}<br>step %{x:,}: %{customdata:.3~g}<extra></extra>",
  }, {
    ...map, z: values.map((row) => steps.map((_, at) => (row[at] === Infinity ? 1 : null))), zmin: 0, zmax: 1,
    colorscale: [[0, "red"], [1, "red"]], showscale: false, hovertemplate: "%{y}<br>step %{x:,}: not finite<extra></extra>",
  }], {
    xaxis: { uirevision: "x", showgrid: false, zeroline: false, title: { text: "step" }, automargin: true },
    yaxis: { type: "category", autorange: "reversed", showgrid: false, automargin: true, ticks: "" },
    height, margin: { l: 8, r: 8, t: 24, b: 24 }, font: { color: color("faint"), size: 11 },
    paper_bgcolor: color("card"), plot_bgcolor: color("card"),
  }, options);
}

function draw(figure) {
  const plot = figure.querySelector(".plot");
  if (plot.dataset.layers) return drawLayers(figure, plot);
  const type = figure.querySelector("input").checked ? "log" : "linear";
  const axis = { gridcolor: color("rule"), zerolinecolor: color("rule"), automargin: true };
  const lines = JSON.parse(plot.dataset.lines);
  const exponentformat = lines.some(({ y }) => y.some((value) => value >= 1e3)) ? "B" : "e";
  Plotly.react(plot, lines.flatMap(traces), {
    // A zoom lasts while its `uirevision` stays the same.
    xaxis: { ...axis, uirevision: "x", hoverformat: ",.0f", rangemode: "tozero" },
    yaxis: { ...axis, uirevision: type, type, hoverformat: ".5~g", exponentformat, minorloglabels: "complete" },
    margin: { l: 44, r: 8, t: 24, b: 24 }, showlegend: false, font: { color: color("faint"), size: 11 },
    paper_bgcolor: color("card"), plot_bgcolor: color("card"),
    hovermode: "x unified", hoverlabel: { namelength: -1, font: { color: color("ink") } },
  }, options);
}

// Only charts in view are drawn, so that a page of many opens at once.
const observer = new IntersectionObserver((entries) => entries.forEach(({ target, isIntersecting }) => {
  if (isIntersecting) draw(target);
  inView[isIntersecting ? "add" : "delete"](target);
}), { rootMargin: "200px" });
figures.forEach((figure) => observer.observe(figure));
document.addEventListener("input", () => inView.forEach(draw));
addEventListener("beforeprint", () => figures.forEach(draw));
