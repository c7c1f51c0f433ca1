// A chat with the server that sent this page. All text enters the page as text nodes, and never as markup.

const element = (id) => document.getElementById(id);
/** How many of the latest chunks the live figures average over. */
const RECENT_CHUNKS = 20;

let messages = [];
/** Aborts the answer that is being written, if there is one. */
let writing = null;

/** Calls the API, and throws the server's own message if it refuses. */
async function call(path, options = {}) {
  const headers = { "Content-Type": "application/json" };
  if (element("key").value) headers.Authorization = `Bearer ${element("key").value}`;
  const response = await fetch(path, { ...options, headers });
  element("unlock").hidden = response.status !== 401;
  if (response.status === 401) throw new Error("This server needs its API key.");
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

/** Yields the JSON of each server-sent event. */
async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    const lines = (unread + part.value).split("\n");
    unread = lines.pop();
    for (const line of lines) {
      if (line === "data: [DONE]") return;
      if (line.startsWith("data: ")) yield JSON.parse(line.slice("data: ".length));
    }
  }
  throw new Error("The connection ended before the answer did.");
}

function append(parent, tag, className, text = "") {
  const conversation = element("conversation");
  const isAtEnd = conversation.scrollHeight - conversation.scrollTop - conversation.clientHeight < 40;
  const child = Object.assign(document.createElement(tag), { className, textContent: text });
  parent.append(child);
  if (isAtEnd) conversation.scrollTop = conversation.scrollHeight;
  return child;
}

/** Shows the speed and the lengths between two moments of an answer. */
function showFigures(first, last) {
  const rounds = last.rounds - first.rounds;
  if (!rounds || last.time === first.time) return;
  element("speed").textContent = ((1000 * (last.emitted - first.emitted)) / (last.time - first.time)).toFixed(0);
  element("verified").textContent = ((last.verified - first.verified) / rounds).toFixed(1);
  element("emitted").textContent = ((last.emitted - first.emitted) / rounds).toFixed(1);
}

/** Writes the answer to `conversation` into `paragraph`, and its text into `answer`. */
async function write(conversation, answer, paragraph) {
  const body = { messages: conversation, stream: true, return_speculation: true };
  if (element("temperature").value) body.temperature = Number(element("temperature").value);
  const options = { method: "POST", body: JSON.stringify(body), signal: writing.signal };
  const moments = [];
  for await (const event of events(await call("v1/chat/completions", options))) {
    if (event.error) throw new Error(event.error.message);
    const { delta, speculation } = event.choices[0];
    answer.content += delta.content ?? "";
    for (const token of speculation.tokens) append(paragraph, "span", token.kind, token.text);
    moments.push({ ...speculation, time: performance.now() });
    showFigures(moments.at(-RECENT_CHUNKS) ?? moments[0], moments.at(-1));
  }
  showFigures(moments[0], moments.at(-1));
}

async function ask(text) {
  const [history, question, answer] = [messages, { role: "user", content: text }, { role: "assistant", content: "" }];
  const shown = [append(element("conversation"), "p", "user", text), append(element("conversation"), "p", "assistant")];
  shown[1].scrollIntoView();
  writing = new AbortController();
  element("send").textContent = "Stop";
  element("message").value = element("problem").textContent = "";
  try {
    await write([...history, question], answer, shown[1]);
  } catch (error) {
    if (error.name !== "AbortError") element("problem").textContent = error.message;
  }
  if (shown[1].hasChildNodes()) {
    history.push(question, answer);
  } else {
    // Nothing came of the question, so it goes back to be sent again.
    shown.forEach((paragraph) => paragraph.remove());
    element("message").value ||= text;
  }
  writing = null;
  element("send").textContent = "Send";
}

async function showModel() {
  try {
    element("model").textContent = (await (await call("v1/models")).json()).data[0].id;
    element("problem").textContent = "";
  } catch (error) {
    element("problem").textContent = error.message;
  }
}

element("compose").addEventListener("submit", (event) => {
  event.preventDefault();
  if (writing) writing.abort();
  else if (element("message").value.trim()) ask(element("message").value);
});
element("message").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!writing) element("compose").requestSubmit();
});
element("clear").addEventListener("click", () => {
  writing?.abort();
  messages = [];
  element("conversation").replaceChildren();
});
element("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  showModel();
});
showModel();
