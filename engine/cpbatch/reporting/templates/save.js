// Returns one SVG blob with all images of `figure`, in the print layout regardless of the viewport width.
function buildStandaloneSvg(figure) {
  const createSvgElement = (name, attributes) => {
    const element = document.createElementNS("http://www.w3.org/2000/svg", name);
    Object.entries(attributes).forEach(([key, value]) => element.setAttribute(key, value));
    return element;
  };
  const subplotWidth = figure.querySelector(".panels svg").viewBox.baseVal.width;
  const width = subplotWidth * figure.dataset.across;
  const groups = [];
  let bottom = 0;
  for (const className of ["title", "panels", "legend"]) {
    let [x, y] = [0, bottom];
    for (const image of figure.querySelectorAll(`.${className} svg`)) {
      const size = image.viewBox.baseVal;
      if (x + size.width > width) [x, y] = [0, bottom];
      const group = createSvgElement("g", { transform: `translate(${x} ${y})` });
      group.append(image.firstElementChild.cloneNode(true));
      groups.push(group);
      x += size.width;
      bottom = Math.max(bottom, y + size.height);
    }
  }
  const viewBox = `0 0 ${width} ${bottom}`;
  const root = createSvgElement("svg", { width: `${width}pt`, height: `${bottom}pt`, viewBox });
  const title = createSvgElement("title", {});
  title.textContent = figure.firstElementChild.getAttribute("aria-label");
  root.append(title, createSvgElement("rect", { width, height: bottom, fill: "#fff" }), ...groups);
  return new Blob([new XMLSerializer().serializeToString(root)], { type: "image/svg+xml" });
}

async function rasteriseSvg(svg) {
  const image = new Image();
  image.src = URL.createObjectURL(svg);
  await image.decode();
  const canvas = document.createElement("canvas");
  const scale = 300 / 96; // 300 dpi output, at 96 CSS pixels per inch.
  [canvas.width, canvas.height] = [image.width * scale, image.height * scale];
  canvas.getContext("2d").drawImage(image, 0, 0, canvas.width, canvas.height);
  return new Promise((resolve) => canvas.toBlob(resolve));
}

document.addEventListener("click", async ({ target }) => {
  if (!target.matches(".save button")) return;
  const figure = target.closest("figure");
  const link = document.createElement("a");
  const svg = buildStandaloneSvg(figure);
  link.href = URL.createObjectURL(target.value === "png" ? await rasteriseSvg(svg) : svg);
  link.download = `${figure.dataset.name}.${target.value}`;
  link.click();
});
document.body.classList.add("scripted");
