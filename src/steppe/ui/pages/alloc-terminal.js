// A terminal inside a task.
import { address, path, token } from "../lib/api.js";
import { draw, h } from "../lib/dom.js";
import { badge, form, muted, prose, select } from "../parts/basics.js";

const PIECE_BYTES = 16_384;

/** Splits at spaces, except inside quotes. */
const words = (line) => [...line.matchAll(/"([^"]*)"|'([^']*)'|\S+/g)].map((found) => found[1] ?? found[2] ?? found[0]);

export function mountTerminal(page, alloc, tasks) {
  let task = tasks[0];
  let session = new AbortController();
  const status = h("span.grow", { role: "status" }, muted("Not connected"));
  const frame = h("iframe.console", { src: "/ui/assets/terminal.html", title: "Terminal" });
  const connectButton = h("button.primary", { disabled: true }, "Connect");
  const start = (values) => {
    session.abort();
    session = new AbortController();
    const query = { task, tty: true, command: JSON.stringify(words(values.get("command"))) };
    const url = location.origin.replace(/^http/, "ws") + address(path`client/allocation/${alloc.ID}/exec`, query);
    connect(
      url,
      frame.contentWindow.terminal,
      (...news) => draw(status, news),
      AbortSignal.any([page.signal, session.signal]),
    );
  };
  frame.addEventListener("load", () => {
    connectButton.disabled = false;
    frame.contentWindow.terminal.attachCustomKeyEventHandler((event) => {
      const leaves = event.key === "Escape" && event.shiftKey; // The shell takes Tab, so the keyboard needs a way out.
      if (leaves) connectButton.focus();
      return !leaves;
    });
  });
  const command = h("input.mono", { name: "command", value: "/bin/sh", required: true, "aria-label": "Command" });
  const taskMenu = select("Task", tasks, task, (name) => (task = name));
  const toolbar = h("div.toolbar", muted("Task"), taskMenu, command, connectButton, status);
  page.rest.append(h("section.card", form(start, toolbar), frame));
}

/** The list of protocols is the only header that a browser lets a page set on a websocket. */
function protocols() {
  const hex = [...token.get()].map((letter) => letter.charCodeAt(0).toString(16)).join("");
  return hex ? ["steppe", `steppe.token.${hex}`] : [];
}

function connect(url, terminal, say, signal) {
  const socket = new WebSocket(url, protocols());
  let farewell = "";
  const send = (frame) => socket.readyState === WebSocket.OPEN && socket.send(JSON.stringify(frame));
  const resize = () => send({ tty_size: { height: terminal.rows, width: terminal.cols } });
  const type = (text) => {
    const data = new TextEncoder().encode(text);
    for (let at = 0; at < data.length; at += PIECE_BYTES) {
      send({ stdin: { data: btoa(String.fromCharCode(...data.subarray(at, at + PIECE_BYTES))) } });
    }
  };
  const listeners = [terminal.onData(type), terminal.onResize(resize)];
  const on = (name, handler) => socket.addEventListener(name, handler, { signal });
  terminal.reset();
  say(muted("Connecting…"));
  on("open", () => {
    resize();
    say(badge("running", "connected"), muted(" Shift+Esc leaves the terminal"));
    terminal.focus();
  });
  on("message", (message) => {
    const frame = JSON.parse(message.data);
    const data = frame.stdout?.data ?? frame.stderr?.data;
    if (data) terminal.write(Uint8Array.from(atob(data), (letter) => letter.charCodeAt(0)));
    if (frame.exited) farewell = `The command exited with code ${frame.result.exit_code ?? 0}.`;
  });
  on("close", ({ reason }) => {
    say(prose(farewell || reason || "The connection ended. The task must be running, and your token must allow exec."));
  });
  signal.addEventListener("abort", () => {
    for (const listener of listeners) listener.dispose();
    socket.close();
  });
}
