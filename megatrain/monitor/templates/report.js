const runs = [...document.querySelectorAll("#runs label")];
const smoothing = document.getElementById("smoothing");
const figures = [...document.querySelectorAll("figure")];
const inView = new Set();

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

function draw(figure) {
  const plot = figure.querySelector(".plot");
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
  }, { responsive: true, displaylogo: false, showTips: false, modeBarButtons: [["zoom2d", "pan2d", "autoScale2d"]] });
}

// Only charts in view are drawn, so that a page of many opens at once.
const observer = new IntersectionObserver((entries) => entries.forEach(({ target, isIntersecting }) => {
  if (isIntersecting) draw(target);
  inView[isIntersecting ? "add" : "delete"](target);
}), { rootMargin: "200px" });
figures.forEach((figure) => observer.observe(figure));
document.addEventListener("input", () => inView.forEach(draw));
addEventListener("beforeprint", () => figures.forEach(draw));
