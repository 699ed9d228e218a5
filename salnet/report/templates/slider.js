// The threshold slider, with its counts, curves and command.

const slider = document.getElementById("slider");
const curveSelect = document.getElementById("curve");
const curves = [...curveSelect.options].map((option) => JSON.parse(option.dataset.curve));
const CHART_AXES = { roc: ["false-alarm-rate", "recall"], pr: ["recall", "precision"] };
// Ties round as in Python, which formats the other rates.
const PERCENT = new Intl.NumberFormat("en", { style: "percent", minimumFractionDigits: 1, roundingMode: "halfEven" });

function computeRates(curve, stop) {
  const caught = curve.caught[stop];
  const falseAlarms = curve.false_alarms[stop];
  return {
    recall: caught / curve.caught[0],
    "false-alarm-rate": falseAlarms / curve.false_alarms[0],
    precision: curve.caught[0] ? caught / (caught + falseAlarms) : NaN,
  };
}

function computePoint(chart, curve, stop) {
  const rates = computeRates(curve, stop);
  const [x, y] = CHART_AXES[chart].map((key) => rates[key]);
  return [100 * x, 100 - 100 * (isNaN(y) ? 1 : y)]; // with nothing flagged, precision is 1
}

function drawChart(chart, curve, stop) {
  const svg = document.getElementById(chart);
  svg.parentNode.hidden = !curve.caught[0] || !curve.false_alarms[0];
  if (svg.parentNode.hidden) return;
  const points = curve.thresholds.map((_, index) => computePoint(chart, curve, index));
  svg.querySelector("polyline").setAttribute("points", points.join(" "));
  svg.querySelector(".saved").setAttribute("transform", `translate(${points[curve.saved]})`);
  svg.querySelector(".selected").setAttribute("transform", `translate(${points[stop]})`);
}

function renderSlider() {
  const curve = curves[curveSelect.selectedIndex];
  const stop = slider.valueAsNumber;
  const threshold = curve.thresholds[stop]; // a float32, which 9 digits identify
  const texts = {
    threshold: threshold.toFixed(3),
    arguments: `--value=${+threshold.toPrecision(9)}${curveSelect.selectedOptions[0].dataset.argument}`,
    caught: curve.caught[stop],
    missed: curve.caught[0] - curve.caught[stop],
    "false-alarms": curve.false_alarms[stop],
    passed: curve.false_alarms[0] - curve.false_alarms[stop],
  };
  for (const [id, rate] of Object.entries(computeRates(curve, stop))) {
    texts[id] = isNaN(rate) ? "unknown" : PERCENT.format(rate);
  }
  for (const [id, text] of Object.entries(texts)) document.getElementById(id).textContent = text;
  slider.ariaValueText = `${texts.threshold}: recall ${texts.recall}, false alarms ${texts["false-alarm-rate"]}`;
  for (const chart in CHART_AXES) drawChart(chart, curve, stop);
}

function resetSlider() {
  const curve = curves[curveSelect.selectedIndex];
  slider.max = curve.thresholds.length - 1;
  slider.value = curve.saved;
  renderSlider();
}

// autocomplete="off" stops the browser from restoring the controls, with no event, after Back.
slider.addEventListener("input", renderSlider);
curveSelect.addEventListener("change", resetSlider);
document.getElementById("reset").addEventListener("click", resetSlider);
resetSlider();
