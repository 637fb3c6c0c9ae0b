// Draws the charts from the top down, and lets the browser paint between them.

const CHARTS = {
  steps: drawSteps,
  phases: drawPhases,
  timeline: drawTimeline,
  histograms: drawHistograms,
  ranks: drawRanks,
  loss: drawLoss,
};

(async () => {
  const sections = JSON.parse(document.getElementById("data").textContent, unpack);
  for (const [key, data] of Object.entries(sections)) {
    try {
      await (CHARTS[key] ?? drawGauge)(document.getElementById(`plot-${key}`), data);
    } catch (error) {
      console.error(error);
      document.getElementById(key).append(element("p", "omission", `This chart could not be drawn: ${error}`));
    }
    await new Promise((resume) => setTimeout(resume));
  }
  document.body.dataset.drawn = "true";
})();
