const labels = [...document.querySelectorAll("#runs label")];
const readout = document.getElementById("readout");

labels.forEach((label, run) => label.querySelector("input").addEventListener("change", (event) => {
  for (const line of document.querySelectorAll(`g[data-run="${run}"]`)) {
    line.style.display = event.target.checked ? "" : "none";
  }
}));

function readingAt(line, x) {
  const distance = (reading) => Math.abs(reading[0] - x);
  const nearest = JSON.parse(line.dataset.readings).reduce((a, b) => (distance(b) < distance(a) ? b : a));
  const label = labels[line.dataset.run];
  const row = document.createElement("div");
  const value = Object.assign(document.createElement("b"), { textContent: nearest[2] });
  const where = ` ${label.textContent}, ${document.body.dataset.x} ${nearest[1]}`;
  row.append(label.querySelector(".swatch").cloneNode(), value, where);
  return row;
}

for (const chart of document.querySelectorAll("svg")) {
  const cursor = chart.querySelector(".cursor");
  chart.addEventListener("pointermove", (event) => {
    const { x } = new DOMPoint(event.clientX, event.clientY).matrixTransform(chart.getScreenCTM().inverse());
    const lines = [...chart.querySelectorAll("g")].filter((line) => line.style.display !== "none");
    readout.replaceChildren(...lines.map((line) => readingAt(line, x)));
    readout.hidden = !lines.length;
    readout.style.left = `${Math.max(0, Math.min(event.clientX + 14, innerWidth - readout.offsetWidth - 20))}px`;
    readout.style.top = `${Math.min(event.clientY + 14, innerHeight - readout.offsetHeight - 8)}px`;
    cursor.setAttribute("d", `M${x} ${cursor.dataset.top}V${cursor.dataset.bottom}`);
  });
  chart.addEventListener("pointerleave", () => {
    readout.hidden = true;
    cursor.removeAttribute("d");
  });
}
