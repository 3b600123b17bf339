// Runs inside terminal.html. The page around the frame owns the websocket, and drives `window.terminal`.
import { FitAddon } from "./vendor/xterm/addon-fit.mjs";
import { Terminal } from "./vendor/xterm/xterm.mjs";

const terminal = new Terminal({
  fontFamily: 'ui-monospace, "SF Mono", Menlo, Consolas, "DejaVu Sans Mono", monospace',
  fontSize: 13,
  scrollback: 5000,
  theme: { background: "#11151a", foreground: "#d9dee5" },
});
const fit = new FitAddon();
terminal.loadAddon(fit);
terminal.open(document.body);
fit.fit();
addEventListener("resize", () => fit.fit());
window.terminal = terminal;
