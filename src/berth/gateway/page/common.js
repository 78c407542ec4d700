// Helpers for status.js and playground.js. The server joins the three files into one module.

const byId = (id) => document.getElementById(id);
// Ray Serve may have mounted the server under a path prefix.
const base = location.pathname.replace(/\/$/, "");

// Creates an element. Strings become text nodes, so nothing from the server is parsed as HTML.
function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children.flat().filter((child) => child || child === 0));
  return node;
}

function table(headings, rows) {
  const row = (tag, cells) => element("tr", "", cells.map((cell) => element(tag, "", cell)));
  return element("table", "", row("th", headings), rows.map((cells) => row("td", cells)));
}

async function fetchRoute(route, options = {}) {
  const key = sessionStorage.getItem("key");
  const headers = key ? { Authorization: `Bearer ${key}` } : {};
  const response = await fetch(base + route, { ...options, headers });
  if (response.ok) return response;
  const body = await response.json().catch(() => ({}));
  const message = body.error?.message ?? `The server responded with status ${response.status}.`;
  throw Object.assign(new Error(message), { status: response.status });
}

async function* readEvents(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let pending = "", piece; !(piece = await reader.read()).done; ) {
    const parts = (pending + piece.value).split("\n\n");
    pending = parts.pop();
    for (const part of parts.filter((each) => each.startsWith("data: {"))) {
      const event = JSON.parse(part.slice("data: ".length));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
}
