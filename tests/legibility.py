"""What keeps a page in a browser from being read."""

import base64
from xml.etree import ElementTree

LEAST_PIXELS = 11

# Only the table of all scores and a confusion matrix may scroll sideways.
_FAULTS = """least => {
  const faults = [], walker = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
  if (document.documentElement.scrollWidth > innerWidth) faults.push("the page scrolls sideways");
  const rgba = colour => colour.match(/[\\d.]+/g).map(Number);
  const behind = element => {
    if (!element) return [255, 255, 255];
    const [r, g, b, alpha = 1] = rgba(getComputedStyle(element).backgroundColor);
    const under = behind(element.parentElement);
    return [r, g, b].map((own, n) => alpha * own + (1 - alpha) * under[n]);
  };
  // As WCAG 2 defines it.
  const luminance = colour => [0.2126, 0.7152, 0.0722].reduce((sum, weight, n) => {
    const part = colour[n] / 255;
    return sum + weight * (part <= 0.04045 ? part / 12.92 : ((part + 0.055) / 1.055) ** 2.4);
  }, 0.05);
  const contrast = element => {
    const ratio = luminance(rgba(getComputedStyle(element).color)) / luminance(behind(element));
    return Math.max(ratio, 1 / ratio);
  };
  const controls = document.querySelectorAll("main :is(button, input, select, img)");
  const parts = [...controls].map(control => [control, control]);
  while (walker.nextNode()) {
    const range = document.createRange();
    range.selectNode(walker.currentNode);
    if (walker.currentNode.data.trim()) parts.push([walker.currentNode.parentElement, range]);
  }
  for (const [element, part] of parts) {
    const box = part.getBoundingClientRect(), text = element.textContent.trim().slice(0, 60);
    if (!box.width || element.closest(".skip") || element.getAttribute("opacity") === "0") continue;
    const svg = element.closest("svg"), size = parseFloat(getComputedStyle(element).fontSize);
    const scale = svg ? svg.clientWidth / svg.viewBox.baseVal.width : 1;
    if (scale * size < least - 0.05) faults.push(`small: ${text}`);
    if (!svg && part !== element && contrast(element) < 4.5) faults.push(`faint: ${text}`);
    if (svg && text.endsWith("…")) faults.push(`cut short: ${text}`);
    if (element.closest("#scores table, .confusion")) continue;
    const frame = (svg ?? element.closest(".scroll") ?? document.body).getBoundingClientRect();
    const [left, right] = [Math.max(0, frame.left), Math.min(innerWidth, frame.right)];
    const isOutside = svg && (box.top < frame.top - 3 || box.bottom > frame.bottom + 3);
    if (box.left < left - 1 || box.right > right + 1 || isOutside) faults.push(`clipped: ${text}`);
  }
  return faults;
}"""


def faults_of(page):
    page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
    faults = page.evaluate(_FAULTS, LEAST_PIXELS)
    scaled = "images => images.map(image => [image.currentSrc, image.width / image.naturalWidth])"
    for url, scale in page.locator(".drawn").evaluate_all(scaled):
        svg = ElementTree.fromstring(base64.b64decode(url.partition(",")[2]))
        for text in svg.iterfind(".//{*}text"):
            words = "".join(text.itertext())
            if (
                scale * float(text.get("font-size").removesuffix("px")) < LEAST_PIXELS
                or "…" in words
            ):
                faults.append(f"small or cut short: {words}")
    return faults
