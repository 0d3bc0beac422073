"use strict";

const views = [];

// As `fitted` in charts/rendering.py.
function fitted(spec, width) {
  spec.params = [{ name: "room", value: width }];
  const panels = spec.usermeta;
  if (!panels) return { ...spec, width, autosize: { type: "fit-x", contains: "padding" } };
  spec.columns = Math.max(1, Math.min(panels.most, Math.floor(width / panels.least)));
  spec.config.view.continuousWidth = Math.min(420, Math.floor(width / spec.columns) - panels.margin);
  return spec;
}

async function drawCharts() {
  views.splice(0).forEach((view) => view.finalize());
  for (const element of document.querySelectorAll("[data-chart]")) {
    try {
      const options = { actions: false, ast: true, mode: "vega-lite", renderer: "svg" };
      const spec = fitted(JSON.parse(element.dataset.chart), element.clientWidth);
      views.push(await vegaEmbed(element, spec, options));
      element.classList.add("ready");
    } catch (error) {
      element.textContent = "This chart could not be drawn. Its numbers are under Scores.";
      console.error(error);
    }
  }
  document.body.dataset.drawn = performance.now();
}

// A page is live by fetching itself again, so the server's templates are its only view.
let shown = document.querySelector("main").innerHTML;
let latestRequest = 0;

// A click is lost if its button is replaced between the press and the release.
let isPressed = false;
for (const name of ["pointerdown", "pointerup", "pointercancel"]) {
  addEventListener(name, () => (isPressed = name === "pointerdown"));
}

async function show(url) {
  const request = ++latestRequest;
  const response = await fetch(url);
  if (response.redirected) return location.assign(response.url);
  if (response.status >= 500) throw new Error(response.statusText);
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  const fresh = page.querySelector("main");
  if (request !== latestRequest || fresh.innerHTML === shown) return;
  if (isPressed || document.querySelector("main :is(td:has(button), form[method=post]):hover")) return;
  if (document.querySelector("tbody:hover [data-job]")) return showStates(fresh);
  shown = fresh.innerHTML;

  const main = document.querySelector("main");
  for (const old of main.querySelectorAll("details[id], [id][data-keep]")) {
    const twin = page.getElementById(old.id);
    if (twin) Object.assign(twin, { open: old.open, checked: old.checked, value: old.value });
  }
  const regions = () => [...main.querySelectorAll(".scroll")];
  const scrolled = new Map(regions().map((e) => [e.ariaLabel, [e.scrollLeft, e.scrollTop]]));
  const focused = main.contains(document.activeElement) && identity(document.activeElement);
  main.style.minHeight = `${main.offsetHeight}px`; // so that the page does not jump while it draws
  main.replaceChildren(...fresh.childNodes);
  [...main.querySelectorAll("a, button, input, summary, [tabindex]")]
    .find((element) => identity(element) === focused)
    ?.focus({ preventScroll: true });
  await drawCharts();
  for (const region of regions()) region.scrollTo(...(scrolled.get(region.ariaLabel) ?? [0, 0]));
  main.style.minHeight = "";
}

// While the pointer is among the jobs, each row and its button stay where they are.
function showStates(fresh) {
  for (const row of document.querySelectorAll("[data-job]")) {
    const state = fresh.querySelector(`[data-job="${row.dataset.job}"] [data-state]`);
    row.style.height = `${row.offsetHeight}px`;
    if (state) row.querySelector("[data-state]").replaceWith(state);
  }
  shown = null;
}

// What a control does, and not its place, which may now be that of another job's Cancel.
function identity(element) {
  const own = ["id", "type", "name", "value", "href", "aria-label"].map((n) => element.getAttribute(n));
  return JSON.stringify([element.tagName, element.closest("[id]")?.id, own]);
}

async function update(url) {
  const offline = document.getElementById("offline");
  try {
    await show(url);
    offline.hidden = true;
  } catch {
    offline.hidden = false;
  }
}

async function stayLive(seconds) {
  for (;;) {
    await new Promise((resolve) => setTimeout(resolve, seconds * 1000));
    const isInUse = document.activeElement.matches("input[type=search], select") || `${getSelection()}`;
    if (!document.hidden && !isInUse) await update(location.href);
  }
}

document.addEventListener("change", async ({ target }) => {
  if (!target.form?.matches("[data-switches]")) return;
  history.replaceState(null, "", `?${new URLSearchParams(new FormData(target.form))}`);
  document.body.setAttribute("aria-busy", "true");
  await update(location.href);
  document.body.removeAttribute("aria-busy");
});

// A double click would send a form twice, and show only the second answer.
document.addEventListener("submit", (event) => {
  if (event.target.method !== "post") return;
  if (event.target.dataset.sent) event.preventDefault();
  event.target.dataset.sent = "true";
});
addEventListener("pageshow", () => document.querySelectorAll("[data-sent]").forEach((form) => delete form.dataset.sent));

let drawnWidth = innerWidth;
let resizing;
addEventListener("resize", () => {
  clearTimeout(resizing);
  if (innerWidth !== drawnWidth) resizing = setTimeout(() => ((drawnWidth = innerWidth), drawCharts()), 200);
});

drawCharts();
if (document.body.dataset.live) stayLive(Number(document.body.dataset.live));
