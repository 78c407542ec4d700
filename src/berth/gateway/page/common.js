// The scripts are joined in order into one module.

const byId = (id) => document.getElementById(id);
// Ray Serve may have put the server under a prefix.
const base = location.pathname.replace(/\/$/, "");

// Strings become text nodes. Nothing that comes from the server is ever read as markup.
function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children.flat().filter((child) => child || child === 0));
  return made;
}

function table(headings, rows) {
  const row = (tag, cells) => element("tr", "", cells.map((cell) => element(tag, "", cell)));
  return element("table", "", row("th", headings), rows.map((cells) => row("td", cells)));
}

async function call(route, options = {}) {
  const key = sessionStorage.getItem("key");
  const headers = key ? { Authorization: `Bearer ${key}` } : {};
  const response = await fetch(base + route, { ...options, headers });
  if (response.ok) return response;
  const body = await response.json().catch(() => ({}));
  const message = body.error?.message ?? `The server answered ${response.status}.`;
  throw Object.assign(new Error(message), { status: response.status });
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let held = "", piece; !(piece = await reader.read()).done; ) {
    const parts = (held + piece.value).split("\n\n");
    held = parts.pop();
    for (const part of parts.filter((each) => each.startsWith("data: {"))) {
      const event = JSON.parse(part.slice("data: ".length));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
}
