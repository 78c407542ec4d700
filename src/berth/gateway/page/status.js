const POLL_MILLISECONDS = 1000;
const AVERAGED_SAMPLES = 5;
const KEPT_SAMPLES = 60;
const samples = []; // {seconds, tokens, rate}, the oldest first
const opened = new Set(); // the details that are open, which outlive each redraw
const drawn = new Map(); // by element, what it was last drawn from

const sum = (items, of) => items.reduce((total, item) => total + of(item), 0);
const percent = (part, whole) => (whole ? `${Math.round((100 * part) / whole)}%` : "–");
const size = (bytes) =>
  bytes >= 2 ** 30 ? `${(bytes / 2 ** 30).toFixed(1)} GiB` : `${Math.round(bytes / 2 ** 20)} MiB`;

function state(word, badge = element("span", "state")) {
  badge.textContent = badge.dataset.state = word;
  return badge;
}

function details(key, title, content) {
  const made = element("details", "", element("summary", "", title), content);
  made.open = opened.has(key);
  made.ontoggle = () => (made.open ? opened.add(key) : opened.delete(key));
  return made;
}

// What has not changed is left alone, so that its text can be selected.
function draw(id, items, card) {
  const from = JSON.stringify(items);
  if (drawn.get(id) !== from) byId(id).replaceChildren(...items.map(card));
  drawn.set(id, from);
}

function deviceCard(device) {
  const parts = {
    weights: sum(device.replicas, (replica) => replica.weights_bytes),
    overhead: sum(device.replicas, (replica) => replica.overhead_bytes),
    cache: sum(device.replicas, (replica) => replica.kv_bytes),
    others: device.others_bytes,
  };
  parts.free = Math.max(0, device.memory_bytes - sum(Object.values(parts), (bytes) => bytes));
  const shown = Object.entries(parts).filter(([, bytes]) => bytes > 0);
  const segments = shown.map(([name, bytes]) => {
    const segment = element("span", name);
    segment.style.width = `${(100 * bytes) / device.memory_bytes}%`;
    return segment;
  });
  const legend = shown.map(([name, bytes]) =>
    element("span", "", element("span", `swatch ${name}`), `${name} ${size(bytes)}`));
  const tenants = device.replicas.map((replica) =>
    element("span", "", `${replica.model} #${replica.replica} `, state(replica.state)));
  return element("div", "card",
    element("div", "row",
      element("h3", "", device.node ? `${device.node}/${device.id}` : device.id),
      device.name,
      element("span", "quiet end", size(device.memory_bytes))),
    element("div", "bar", segments),
    element("div", "row quiet", legend),
    element("p", "row", tenants, device.unused && `Unused: ${device.unused}.`));
}

function modelCard(model) {
  const { totals, replicas, name } = model;
  const rows = replicas.map((replica, index) => [
    index + 1, state(replica.state), [replica.node, replica.devices.join(", ")].filter(Boolean).join("/"),
    replica.in_flight, replica.served, replica.restarts,
  ]);
  const failures = replicas.flatMap((replica, index) => replica.last_error ? [
    element("p", "problem", `Replica ${index + 1}: ${replica.last_error}`),
    replica.log_tail.length > 0 &&
      details(`${name} ${index}`, "The end of its log", element("pre", "", replica.log_tail.join("\n"))),
  ] : []);
  const counts = `${totals.requests} request${totals.requests === 1 ? "" : "s"}, ${totals.errors} refused or failed, ${model.queued} waiting`;
  const hits = totals.cached_tokens && `, ${percent(totals.cached_tokens, totals.prompt_tokens)} from the cache`;
  return element("div", "card",
    element("div", "row",
      element("h3", "", model.names.join(", ")), state(model.state), model.pinned && state("pinned"),
      element("span", "quiet end", `${model.task} on ${model.engine}, ${model.context.toLocaleString()} tokens`)),
    rows.length > 0 && table(["Replica", "State", "Devices", "In flight", "Served", "Restarts"], rows),
    model.last_error && element("pre", "problem", model.last_error),
    failures,
    element("p", "quiet", counts + (hits || "")),
    details(name, "Why this plan", element("ul", "", model.reasons.map((why) => element("li", "", why)))));
}

function showFigures(models) {
  const total = (key) => sum(models, (model) => model.totals[key]);
  const now = { seconds: performance.now() / 1000, tokens: total("completion_tokens") };
  const then = samples.at(-AVERAGED_SAMPLES) ?? samples[0];
  now.rate = then ? Math.max(0, now.tokens - then.tokens) / (now.seconds - then.seconds) : 0;
  if (samples.push(now) > KEPT_SAMPLES) samples.shift();
  const peak = Math.max(1, ...samples.map((sample) => sample.rate));
  const points = samples.map((sample, index) =>
    `${KEPT_SAMPLES - samples.length + index},${20 - (20 * sample.rate) / peak}`);
  byId("trend").setAttribute("points", points.join(" "));
  byId("tokens").textContent = Math.round(now.rate).toLocaleString();
  byId("in-flight").textContent = sum(models.flatMap((model) => model.replicas), (replica) => replica.in_flight);
  byId("queued").textContent = sum(models, (model) => model.queued);
  byId("hits").textContent = percent(total("cached_tokens"), total("prompt_tokens"));
}

async function poll() {
  let needsKey = false;
  try {
    const status = await (await call("/status", { signal: AbortSignal.timeout(10000) })).json();
    state(status.draining ? "stopping" : status.models.length ? "serving" : "planning", byId("condition"));
    byId("version").textContent = status.version;
    showFigures(status.models);
    draw("devices", status.devices, deviceCard);
    draw("models", status.models, modelCard);
    offerModels(status.models);
    byId("main").hidden = false;
  } catch (error) {
    needsKey = error.status === 401;
    state(needsKey ? "locked" : "unreachable", byId("condition"));
  }
  byId("key-form").hidden = !needsKey;
  byId("key-problem").textContent = needsKey && sessionStorage.getItem("key") ? "That is not it." : "";
  if (!needsKey) setTimeout(poll, POLL_MILLISECONDS);
}

byId("key-form").onsubmit = (event) => {
  event.preventDefault();
  // A header cannot hold other characters, and no request would be sent at all.
  sessionStorage.setItem("key", byId("key").value.trim().replace(/[^ -~]/g, "?"));
  byId("key-form").hidden = true;
  poll();
};
poll();
